import random

import pytest

from bfdet_ray.runtime import seals


@pytest.mark.parametrize("seal", [seals.JSON, seals.ONNX], ids=["json", "onnx"])
def test_any_change_breaks_a_seal(tmp_path, seal):
    file, draw = tmp_path / "file", random.Random(0)
    assert seals.is_replaceable(str(file))
    seals.write_sealed(str(file), [draw.randbytes(20), draw.randbytes(9)], seal)
    assert seals.is_replaceable(str(file))
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for changed in (*flipped, whole[1:], whole[:-1], whole + b" ", b"{}"):
        file.write_bytes(changed)
        assert not seals.is_replaceable(str(file))
    file.write_bytes(b"")
    assert seals.is_replaceable(str(file))
