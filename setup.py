"""Builds the C kernels. The metadata is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "sat.kernels._native",
    sources=sorted(glob("sat/kernels/csrc/*.c")),
    depends=sorted(glob("sat/kernels/csrc/*.h")),
    # No -march: the code chooses its instructions when it runs, so a build works on any CPU of its architecture.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a compiler the install succeeds, and torch does the work
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
