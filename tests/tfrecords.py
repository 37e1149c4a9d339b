"""Writes TFRecords from the description of the format, with no library."""

import struct


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def nested(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def example(packed=True, **features):
    entries = b""
    for name, ids in features.items():
        values = nested(1, b"".join(map(varint, ids))) if packed else b"".join(b"\x08" + varint(i) for i in ids)
        entries += nested(1, nested(1, name.encode()) + nested(2, nested(3, values)))
    return nested(1, entries)


def record(packed=True, **features):
    return framed(example(packed, **features))
