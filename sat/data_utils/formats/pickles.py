"""Token ids in pickle files, read without running any code that the file names.

Even NumPy's own constructors can be made to read arbitrary memory, so arrays are rebuilt by small stand-ins that know
only integer types.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.formats.text import open_bytes
from sat.data_utils.storage.token_store import Chunk, as_ids
from sat.errors import DataError, listing

#: A pickle can refer to one list any number of times, so a small file could expand to more ids than a disk holds.
_IDS_PER_BYTE, _IDS_FLOOR = 100, 1 << 26
_INTEGER, _SMALL_FRAME = rb"(?:K.|M..|J....|[IL][^\n]*\n)", rb"\x95...\0{5}"
#: Runs of opcodes that only append integers to a list. They are most of a file, and the safety check skips them.
_APPENDED_IDS = re.compile(rb"(?:\((?:%b|%b)*+e|%ba)*+" % (_INTEGER, _SMALL_FRAME, _INTEGER), re.DOTALL)
#: Opcodes that hash their operands: each one for a set, and every second one (the keys) for a dict.
_HASHING = {"DICT": 2, "SETITEM": 2, "SETITEMS": 2, "ADDITEMS": 1, "FROZENSET": 1}
_STRING = next(instruction for instruction in pickletools.opcodes if instruction.name == "STRING")


class _Dtype:
    """Stands in for `numpy.dtype` while unpickling, and accepts only integer types."""

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch("[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds a NumPy array of {code!r:.20}, not of whole numbers")
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    """Stands in for `numpy.ndarray` while unpickling. The real array ends up in `value`."""

    def __init__(self, *_: Any) -> None:
        self.value: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran_order, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran_order else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    # Python 2 wrote bytes as text.
    return np.frombuffer(_to_bytes(data) if isinstance(data, str) else data, dtype.value).reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: Any) -> int:
    return int(_from_buffer(data, dtype, (), "C"))


def _to_bytes(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _to_bytes,
    ("__builtin__", "bytes"): _to_bytes,
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that resolves only the names in `_STAND_INS`, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and sat runs no code from a data file")
        return lambda *arguments: stand_in(*arguments)  # a new object, since a pickle can set attributes on it


def pickled_documents(path: Path, key: str) -> Iterator[Chunk]:
    """Yield the documents in a pickle of a list of ids, a list of such lists, or NumPy arrays.

    If the pickle holds a dict, the documents are taken from its entry `key`.
    """
    number, ids_left = 0, max(_IDS_FLOOR, _IDS_PER_BYTE * path.stat().st_size)
    for content in _load_all(path):
        if isinstance(content, dict):
            if key not in content:
                names = listing(name for name in content if isinstance(name, str))
                raise DataError(f"{path} holds a dict without {key!r}. Name one of these as the key: {names}.")
            content = content[key]
        content = _unwrap(content)
        if isinstance(content, np.ndarray):
            is_nested = content.ndim == 2
        else:
            is_nested = isinstance(content, list | tuple) and bool(content) and type(content[0]) is not int
        for document in content if is_nested else [content]:
            ids = as_ids(_unwrap(document), f"{path}, document {number} (counting from 0)")
            ids_left -= len(ids)
            if ids_left < 0:
                raise DataError(
                    f"{path} expands to over {_IDS_PER_BYTE} ids for each of its bytes, which is the limit. "
                    "Store each document once, and repeat them with epochs."
                )
            yield Chunk(ids, number)
            number += 1


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else value


def _load_all(path: Path) -> Iterator[Any]:
    """Yield every pickled object in the file. A loop around `pickle.dump` writes several, one after another."""
    with open_bytes(path) as file:
        raw = file.read()
    data = io.BytesIO(raw)
    while data.tell() < len(raw):
        try:
            _check_instructions(raw, data.tell())
            content = _Unpickler(data, encoding="latin1").load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise DataError(
                f"{path} cannot be read as pickled token ids: {str(error) or type(error).__name__}. "
                "Save a list of ids, a list of such lists, or NumPy arrays of integers."
            ) from None
        yield content


def _check_instructions(raw: bytes, start: int) -> None:
    """Scan the opcodes of the pickle at offset `start`, and raise if loading it could exhaust memory or time.

    The unpickler allocates whatever a length or a memo index asks for, so one wrong byte can cost gigabytes.
    """
    stream, stack, name = io.BytesIO(raw), _Stack(), ""
    stream.seek(start)
    while name != "STOP":
        stream.seek(_APPENDED_IDS.match(raw, stream.tell()).end())  # type: ignore[union-attr]
        try:
            instruction, argument = _next_instruction(raw, stream)
            name = instruction.name
            if name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(raw):
                raise ValueError(f"{argument} is more than the file's size")
            stack.follow(instruction, argument)
        except (ValueError, LookupError) as error:
            raise pickle.UnpicklingError(f"it is truncated or damaged near byte {stream.tell()} ({error})") from None


def _next_instruction(raw: bytes, stream: io.BytesIO) -> tuple[pickletools.OpcodeInfo, Any]:
    if raw.startswith(b"S", stream.tell()):  # genops refuses the bytes that Python 2 wrote as text
        return _STRING, stream.readline()
    return next(pickletools.genops(stream))[:2]


class _Stack:
    """Simulates the unpickler's stack, to refuse a pickle that would hash a tuple or a frozenset.

    Python hashes these with unbounded recursion. As a dict key, a deeply nested tuple crashes the process, and one that
    shares its halves takes years. For each value, only whether it is of such a type is tracked.
    """

    def __init__(self) -> None:
        self._frames: list[list[bool]] = [[]]
        self._memo: dict[int, bool] = {}

    def follow(self, instruction: pickletools.OpcodeInfo, argument: Any) -> None:
        """Apply one opcode to the simulated stack."""
        name, needs, frames = instruction.name, instruction.stack_before, self._frames
        if name == "MARK":
            frames.append([])
        elif name.endswith(("PUT", "MEMOIZE")):
            self._memo[len(self._memo) if argument is None else argument] = frames[-1][-1]
        elif name.endswith("GET"):
            frames[-1].append(self._memo[argument])
        else:
            is_marked = pickletools.markobject in needs
            items = frames.pop() if is_marked else []
            count = needs.index(pickletools.markobject) if is_marked else len(needs)
            taken = [frames[-1].pop() for _ in range(count)][::-1]
            if name in _HASHING and any((items if is_marked else taken[1:])[:: _HASHING[name]]):
                raise pickle.UnpicklingError("it has a tuple or a set as a key, or in a set")
            # An opcode that modifies or duplicates a value has it as its first operand.
            is_nested = name.startswith(("TUPLE", "FROZENSET")) or any(taken[:1])
            frames[-1] += [is_nested] * len(instruction.stack_after)
