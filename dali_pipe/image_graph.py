"""The DALI graph for images. The CPU and GPU forms differ only in the decoder's arguments."""

from typing import Any

from nvidia.dali import fn, types

from dali_pipe.image_transform import ImageTransform


def _inputs(*names: str) -> dict[str, Any]:
    return {name: fn.external_source(name=name) for name in names}


def define_image_graph(
    transform: ImageTransform, encoded: Any, on_gpu: bool, train: bool, hardware_share: float
) -> Any:
    """From encoded bytes to normalised float32 pixels, [height, width, channel]. No operator here is random."""
    # Pinning decoder threads would put those of every rank on the same first cores.
    decoder = {"device": "mixed", "hw_decoder_load": hardware_share, "affine": False} if on_gpu else {"device": "cpu"}
    decoder |= {"output_type": types.RGB, "jpeg_fancy_upsampling": True}
    bicubic = transform.interpolation == "bicubic"
    resampling = {"interp_type": types.INTERP_CUBIC if bicubic else types.INTERP_LINEAR, "antialias": True}
    finishing: dict[str, Any] = {}

    if train:
        start, shape = _inputs("crop_start", "crop_shape").values()
        images = fn.decoders.image_slice(encoded, start=start, shape=shape, axes=[0, 1], **decoder)
        images = fn.resize(images, size=[float(side) for side in transform.shape], **resampling)
        if transform.color_jitter or transform.grayscale:
            images = fn.color_twist(images, **_inputs("brightness", "contrast", "saturation", "hue"))
        if transform.rotate:
            images = fn.rotate(images, keep_size=True, fill_value=0, **_inputs("angle"))
        if transform.flip:
            finishing = _inputs("mirror")
    else:
        images = fn.decoders.image(encoded, **decoder)
        images = fn.resize(images, **_inputs("roi_start", "roi_end", "size"), **resampling)
        if transform.resize_mode == "longest":
            fill = [(transform.fill_color / 255 - m) / s for m, s in zip(transform.mean, transform.std, strict=True)]
            # Just under a half puts an odd row of padding last, as open_clip does.
            centre = {"crop_pos_x": 0.4999, "crop_pos_y": 0.4999}
            finishing = {"crop": transform.shape, "out_of_bounds_policy": "pad", "fill_values": fill, **centre}

    # Channels stay last: torch takes that as a view, and the patch embedding wants it so.
    return fn.crop_mirror_normalize(
        images,
        mean=[255 * value for value in transform.mean],
        std=[255 * value for value in transform.std],
        dtype=types.FLOAT,
        output_layout="HWC",
        **finishing,
    )
