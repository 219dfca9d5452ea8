"""The three encodings of a payload, and the rings and packets that carry them."""

import contextlib
import datetime
import fractions
import os
import pickle
import struct
from collections import deque

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from joulepace import InputError
from joulepace.wire.codec import MessageError
from joulepace.worker.links import _shared_memory as shared_memory
from joulepace.worker.payloads import _fast as fast
from joulepace.worker.payloads import pickled, safe
from joulepace.worker.protocol._packets import MemoryFile, PacketCodec
from joulepace.worker.protocol.messages import FROM_WORKER

SHAPES = np_st.array_shapes(min_dims=0, min_side=0, max_side=4)
NUMBERS = st.one_of(
    np_st.boolean_dtypes(),
    np_st.integer_dtypes(),
    np_st.floating_dtypes(),
    np_st.complex_number_dtypes(),
)
DOUBLE = int.from_bytes(b"<f8", "little")
FORMS = {
    "safe": (safe.pack, safe.unpack),
    "pickled": (pickled.pack, pickled.unpack_in_caller),
    "fast": (fast.FastPacker().pack, fast.unpack),
}


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def carried(form, values):
    pack, unpack = FORMS[form]
    return unpack([bytes(frame) for frame in pack(values)])


def assert_same(found, array):
    assert (found.dtype, found.shape) == (array.dtype, array.shape)
    assert found.tobytes() == array.tobytes()


@pytest.mark.parametrize("form", FORMS)
@given(array=np_st.arrays(NUMBERS, SHAPES))
def test_arrays_keep_their_type_shape_and_bits(form, array):
    for each in (array, array[::-2] if array.ndim else array[()]):
        [(found,)] = carried(form, [(each,)])
        assert type(found) is type(each)
        assert_same(found, each)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["safe", "pickled"])
@given(array=np_st.arrays(np_st.scalar_dtypes() | np_st.array_dtypes(), SHAPES))
def test_so_do_records_text_and_times(form, array):
    assert_same(carried(form, [array.T])[0], array.T)


@pytest.mark.parametrize("form", FORMS)
def test_a_large_array_is_not_copied_on_either_side(form):
    array = np.arange(100_000.0)
    pack, unpack = FORMS[form]
    assert np.shares_memory(unpack(pack([array]))[0], array)


def test_values_come_from_another_machine_with_their_types():
    values = [{4: np.float32(1.5), (1, 2): {3}}, 2**80, 1j, "\udc80", fractions.Fraction(1, 3)]
    values += [datetime.date(2020, 1, 2), range(3), b"x", None, np.array([{}, 1], object)]
    assert repr(carried("safe", values)) == repr(values)
    with pytest.raises(InputError, match="type module cannot come back from another machine"):
        safe.pack([os])


def test_the_fast_encoding_keeps_scalars_and_tuples():
    values = [
        None,
        True,
        False,
        -(2**63),
        2**63 - 1,
        -0.0,
        float("nan"),
        "",
        "text",
        (1, ((), 2.5)),
    ]
    assert repr(carried("fast", values)) == repr(values)


@given(packet=st.binary() | st.lists(st.integers(-2, 9)).map(lambda values: words(*values)))
def test_any_bytes_are_read_or_refused(packet):
    with contextlib.suppress(MessageError):
        PacketCodec(FROM_WORKER).unpack(packet)
    with contextlib.suppress(MessageError):
        fast.unpack([packet, packet])


@pytest.mark.parametrize("value", [[1], 2**64, "\udc80", np.array(["a"]), np.ma.masked_all(2)])
def test_the_fast_encoding_declines_what_it_would_change(value):
    assert fast.FastPacker().pack([1.5, value]) is None


@pytest.mark.parametrize(
    ("unpack", "frames"),
    [
        (safe.unpack, [pickle.dumps(os.getpid)]),
        (safe.unpack, [msgpack.packb(msgpack.ExtType(127, msgpack.packb(["|O", [1], bytes(8)])))]),
        (fast.unpack, [words(0, int.from_bytes(b"|O", "little"), 1, 1), bytes(8)]),
        (fast.unpack, [words(0, DOUBLE, 1, 2), bytes(8)]),
        (fast.unpack, [words(0, DOUBLE, 2**62), bytes(8)]),
        (fast.unpack, [words(0, DOUBLE, 1, 1)]),
        (fast.unpack, [words(3, 0)]),
        (fast.unpack, [words(2, 1) * 100_000]),
        (fast.unpack, [words(8, -8)]),
        (fast.unpack, [words(99)]),
        (PacketCodec(FROM_WORKER).unpack, words(1, 1, 1) + struct.pack("<d", float("nan"))),
        (PacketCodec(FROM_WORKER).unpack, words(1, 1, 2**62)),
        (PacketCodec(FROM_WORKER).unpack, words(2, 9) + bytes(8)),
        (PacketCodec(FROM_WORKER).unpack, words(0, 0, 0, 0, 2, 0, 1)),
        (PacketCodec(FROM_WORKER).unpack, b""),
    ],
)
def test_what_is_not_data_is_refused(unpack, frames):
    with pytest.raises(MessageError):
        unpack(frames)


@pytest.mark.slow
@given(rng=st.randoms(use_true_random=True))
def test_a_ring_delivers_in_order_and_when_empty_takes_the_largest_record(rng):
    memory = MemoryFile()
    descriptor = memory.descriptor
    os.ftruncate(descriptor, shared_memory.MEMORY_BYTES)
    writer, reader = (
        shared_memory.RingPair(descriptor, True),
        shared_memory.RingPair(descriptor, False),
    )
    inside = deque()
    for _ in range(60):
        if rng.random() < 0.55:
            size = rng.choice([0, 1, 5000, 300_000, shared_memory.MAX_RECORD_BYTES - 9])
            record = [rng.randbytes(9), rng.randbytes(size)]
            fits = writer.put(record)
            assert fits or inside
            if fits:
                inside.append(record)
        else:
            assert reader.take() == (inside.popleft() if inside else None)
    assert writer.take() is None
