"""The little of protobuf that it takes to get whole numbers out of a `tf.train.Example`."""

from collections.abc import Iterator

import numpy as np

from sat.errors import DataError, did_you_mean, listing

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_INT64_LIST = 3
_OTHER_LISTS = {1: "bytes", 2: "floats"}


class Example:
    def __init__(self, payload: bytes, place: str) -> None:
        self._place = place
        self._features: dict[str, bytes] = {}
        for features in self._values(payload, 1):
            for entry in self._values(features, 1):
                parts = dict(self._fields(entry))
                self._features[parts.get(1, b"").decode(errors="replace")] = parts.get(2, b"")
        if not self._features:  # almost any bytes parse as a message of unknown fields
            raise self._malformed()

    def __contains__(self, name: str) -> bool:
        return name in self._features

    def integers(self, name: str) -> np.ndarray:
        if name not in self._features:
            raise DataError(
                f"{self._place} has no feature {name!r}, only: {listing(sorted(self._features))}. "
                f"Name the one with the token ids as the key.{did_you_mean(name, self._features)}"
            )
        packed = []
        for kind, values in self._fields(self._features[name]):
            if kind in _OTHER_LISTS:
                raise DataError(
                    f"{self._place}: the feature {name!r} holds {_OTHER_LISTS[kind]}. Write ids as an int64_list."
                )
            if kind == _INT64_LIST:
                packed += self._values(values, 1)  # an unpacked list is the same varints, one to a field
        return self._unpack(b"".join(packed))

    def _unpack(self, data: bytes) -> np.ndarray:
        if not data:
            return np.zeros(0, np.int64)
        raw = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(raw < 0x80) + 1
        starts = np.concatenate(([0], ends[:-1]))
        if data[-1] >= 0x80 or (widths := ends - starts).max() > 10:
            raise self._malformed()
        shifts = 7 * (np.arange(len(raw)) - np.repeat(starts, widths))
        return np.bitwise_or.reduceat((raw & 0x7F).astype(np.int64) << shifts, starts)

    def _values(self, message: bytes, wanted: int) -> list[bytes]:
        return [value for number, value in self._fields(message) if number == wanted]

    def _fields(self, message: bytes) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < len(message):
            tag, start = self._varint(message, at)
            if tag & 7 == _DELIMITED:
                size, start = self._varint(message, start)
                at = start + size
            elif tag & 7 == _VARINT:
                at = self._varint(message, start)[1]
            elif tag & 7 in _FIXED_WIDTHS:
                at = start + _FIXED_WIDTHS[tag & 7]
            else:
                raise self._malformed()
            if at > len(message):
                raise self._malformed()
            yield tag >> 3, message[start:at]

    def _varint(self, message: bytes, at: int) -> tuple[int, int]:
        value = 0
        for count, byte in enumerate(message[at : at + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        raise self._malformed()

    def _malformed(self) -> DataError:
        return DataError(f"{self._place} is not a tf.train.Example. Write each record as one, with an int64_list.")
