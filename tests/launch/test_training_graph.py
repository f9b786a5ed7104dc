import pytest
import torch

pytest.importorskip("nvidia.dali")

from nvidia.dali import fn

from dali_pipe.media import image_graph
from launch.commands import doctor
from launch.commands.training_graph import count_decoders, try_training_graph

CPU = torch.device("cpu")


def test_doctor_sees_a_fall_back_to_the_cpu():
    with pytest.raises(RuntimeError, match=r"8 of 8 JPEGs were decoded on the CPU.*within 0.00 grey.*images/s"):
        doctor.compare_training_graph(CPU, 1, 8)


def test_doctor_sees_a_crop_that_is_one_pixel_off(monkeypatch):
    def shifted(encoded, crop, decoder):
        crop = crop | {"start": crop["start"] + 1, "out_of_bounds_policy": "pad"}
        return fn.slice(fn.decoders.image(encoded, **decoder), **crop)

    def second_goes_wrong(*arguments):
        trial = try_training_graph(*arguments)
        monkeypatch.setattr(image_graph, "crop_while_decoding", shifted)
        return trial

    monkeypatch.setattr(doctor, "try_training_graph", second_goes_wrong)
    with pytest.raises(RuntimeError, match="pixels differ from the CPU"):
        doctor.compare_training_graph(CPU, 1, 8)


def test_doctor_does_not_pass_an_idle_hardware_decoder():
    trial = try_training_graph(CPU, 1, 8)
    with pytest.raises(RuntimeError, match="this kind of card has one, but no hardware decoder took any of 8"):
        doctor.judge_jpeg_hardware(trial, (9, 0))
    with pytest.raises(doctor._Absent, match="no hardware decoder took any"):
        doctor.judge_jpeg_hardware(trial, (8, 6))
    # As nvImageCodec's image_generic_codec.h words them.
    others = b"0: nvjpeg_cuda_decoder process #6\n1: libjpeg_turbo_decoder process #7\n"
    quota = b"nvjpeg_hw_decoder selecting max batch size to 7 mini_bs=7\n"
    assert count_decoders(others, 8) == (1, 0) and count_decoders(quota + others, 8) == (1, 6)
    assert "took 6 of 8" in doctor.judge_jpeg_hardware(trial._replace(decoded_by_hardware=6), (9, 0))


@pytest.mark.gpu
def test_the_gpu_decodes_training_images_itself():
    assert "none of 64 JPEGs" in doctor.compare_training_graph(torch.device("cuda", 0), 4, 64)
