"""Prints the bytes that a verify's attention moves on Vulkan's software device, over the cache's.

    LD_PRELOAD=build/subgroup_barriers.so python -m tests.devices.count_bytes DEVICE VARIANT

Each shader gets an atomic addition after every load and store in a buffer, so this counts ggml's
as well as ours. The counter is in this process's memory, which only a software device can reach.
"""

import ctypes
import sys
from itertools import count

import numpy as np

from pyllmtp.llama.devices import choose_devices
from pyllmtp.llama.graphs import Backend
from tests.devices.test_attention import attend
from tests.gpu.cases import verify_of_27b

# SPIR-V's numbers.
MEMORY_MODEL, CAPABILITY, INT, FLOAT, VECTOR, POINTER, CONSTANT = 14, 17, 21, 22, 23, 32, 43
FUNCTION, LOAD, STORE, ACCESS_CHAIN, TO_POINTER, ATOMIC_ADD = 54, 61, 62, 65, 120, 234
INT64, ADDRESSES, ADDRESSING, PHYSICAL_BUFFER, BUFFER, WORKGROUP = 11, 5347, 5348, 5349, 12, 2


def instructions(words):
    while words:
        yield words[0] & 0xFFFF, words[1 : words[0] >> 16]
        del words[: words[0] >> 16]


def with_counter(words, address):
    ids, code, out = count(words[3]), list(instructions(words[5:])), words[:5]

    def emit(op, *operands):
        out.extend([(len(operands) + 1) << 16 | op, *operands])

    def unsigned(bits):
        found = [operands[0] for op, operands in code if op == INT and operands[1:] == [bits, 0]]
        if not found:
            emit(INT, new := next(ids), bits, 0)
        return found[0] if found else new

    emit(CAPABILITY, INT64)
    emit(CAPABILITY, ADDRESSES)
    sizes, pointees, accesses, numbers = {}, {}, {}, {}
    for op, operands in code:
        if op == MEMORY_MODEL:
            operands[0] = ADDRESSING
        elif op in (INT, FLOAT):
            sizes[operands[0]] = operands[1] // 8
        elif op == VECTOR:
            sizes[operands[0]] = sizes.get(operands[1], 0) * operands[2]
        elif op == POINTER and operands[1] == BUFFER:
            pointees[operands[0]] = operands[2]
        elif op == ACCESS_CHAIN and operands[0] in pointees:
            accesses[operands[1]] = pointees[operands[0]]
        elif op == FUNCTION and not numbers:
            word, long, pointer, counter = unsigned(32), unsigned(64), next(ids), next(ids)
            emit(POINTER, pointer, PHYSICAL_BUFFER, word)
            emit(CONSTANT, long, counter, address & 0xFFFFFFFF, address >> 32)
            for number in range(33):
                emit(CONSTANT, word, numbers.setdefault(number, next(ids)), number)
        emit(op, *operands)
        if op in (LOAD, STORE) and (kind := accesses.get(operands[2 * (op == LOAD)])):
            emit(TO_POINTER, pointer, place := next(ids), counter)
            size = numbers[sizes[kind]]
            emit(ATOMIC_ADD, word, next(ids), place, numbers[WORKGROUP], numbers[0], size)
    out[3] = next(ids)
    return out


def main(device, variant):
    counter, kept = ctypes.c_uint32(), []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_size_t))
    def rewrite(code, size):
        words = np.frombuffer(ctypes.string_at(code[0], size[0]), np.uint32).tolist()
        kept.append(np.array(with_counter(words, ctypes.addressof(counter)), np.uint32))
        code[0], size[0] = kept[-1].ctypes.data, kept[-1].nbytes

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "rewrite_shader")
    hook.value = ctypes.cast(rewrite, ctypes.c_void_p).value
    # KV heads share nothing, so one stands for all four. It gets as many splits as on any card.
    case, cache_bytes = verify_of_27b(n_kv_heads=1)
    assert attend(Backend(*choose_devices([device], None)), case, variant) is not None
    print(f"{counter.value / cache_bytes:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
