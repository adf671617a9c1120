"""How numba reads a `Bundle`, and a random generator. To a loop each is one integer: an address."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    overload_method,
    register_model,
    unbox,
)
from numba.np.random.distributions import random_standard_exponential, random_standard_normal
from numba.np.random.generator_core import next_double

_INTEGER = ir.IntType(64)
_SLOTS = 3  # for each field in a bundle's table: an integer or an address, and then an array's shape


class BundleType(types.Type):
    def __init__(self, name: str, members: dict[str, types.Type]) -> None:
        self.members = members
        super().__init__(name)

    @property
    def key(self) -> tuple:
        return self.name, tuple(self.members.items())


@infer_getattr
class _Members(AttributeTemplate):
    key = BundleType

    def generic_resolve(self, kind: BundleType, name: str) -> types.Type | None:
        return kind.members.get(name)


def _load(builder: ir.IRBuilder, address: ir.Value, slot: int) -> ir.Value:
    """One integer of a table that never changes, so that LLVM may take the load out of a loop."""
    value = builder.load(builder.gep(builder.inttoptr(address, _INTEGER.as_pointer()), [_INTEGER(slot)]))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_getattr_generic(BundleType)
def _member(context: Any, builder: ir.IRBuilder, kind: BundleType, address: ir.Value, name: str) -> ir.Value:
    member = kind.members[name]
    slot = _SLOTS * list(kind.members).index(name)
    first = _load(builder, address, slot)
    if not isinstance(member, types.Array):
        return first
    shape = [_load(builder, address, slot + 1 + axis) for axis in range(member.ndim)]
    item = _INTEGER(context.get_abi_sizeof(context.get_data_type(member.dtype)))
    strides = [*(builder.mul(item, length) for length in shape[1:]), item]
    model = context.data_model_manager[member]
    parts = {
        "nitems": shape[0] if member.ndim == 1 else builder.mul(*shape),
        "itemsize": item,
        "data": builder.inttoptr(first, context.get_data_type(member.dtype).as_pointer()),
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }
    array = ir.Constant(model.get_value_type(), None)  # it has no owner, so no references are counted
    for part, value in parts.items():
        array = model.set(builder, array, value, part)
    return array


class _StreamType(types.Type):
    pass


class Stream:
    """Draws in a loop what `random` would, and shares its state. It has three of a `Generator`'s methods."""

    _numba_type_ = _StreamType("Stream")

    def __init__(self, random: np.random.Generator) -> None:
        self.address = random.bit_generator.ctypes.bit_generator.value  # NumPy's `bitgen_t`
        self.random = random.random
        self.standard_normal = random.standard_normal
        self.standard_exponential = random.standard_exponential


@intrinsic
def _bits(typing: Any, stream: Any) -> Any:
    kind = types.NumPyRandomBitGeneratorType("bit_generator")

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        model = context.data_model_manager[kind]
        bits = ir.Constant(model.get_value_type(), None)
        for slot, name in enumerate(["state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"]):
            bits = model.set(builder, bits, _load(builder, values[0], slot), name)
        return bits

    return kind(stream), build


@overload_method(_StreamType, "random", strict=False)
def _uniform(stream: Any) -> Any:
    return lambda stream: next_double(_bits(stream))


@overload_method(_StreamType, "standard_normal", strict=False)
def _normal(stream: Any) -> Any:
    return lambda stream: random_standard_normal(_bits(stream))


@overload_method(_StreamType, "standard_exponential", strict=False)
def _exponential(stream: Any) -> Any:
    return lambda stream: random_standard_exponential(_bits(stream))


def _unbox(kind: types.Type, python_object: ir.Value, c: Any) -> NativeValue:
    number = c.pyapi.object_getattr_string(python_object, "address")
    address = cgutils.alloca_once(c.builder, _INTEGER, zfill=True)
    failed = cgutils.is_null(c.builder, number)
    with c.builder.if_then(c.builder.not_(failed)):
        c.builder.store(c.pyapi.long_as_longlong(number), address)
        c.pyapi.decref(number)
    return NativeValue(c.builder.load(address), is_error=failed)


for _kind in (BundleType, _StreamType):
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, _INTEGER))
    unbox(_kind)(_unbox)
