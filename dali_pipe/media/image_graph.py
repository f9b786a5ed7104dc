"""The DALI graph for images. The CPU and GPU forms differ only in how they decode."""

from typing import Any

from nvidia.dali import fn, types

from dali_pipe.media.settings import ImageSettings


def _inputs(*names: str) -> dict[str, Any]:
    return {name: fn.external_source(name=name) for name in names}


def crop_after_decoding(encoded: Any, crop: dict[str, Any], decoder: dict[str, Any]) -> Any:
    """For a GPU. Below nvJPEG 13.2, a region of a subsampled JPEG would go to the CPU, or be upsampled otherwise."""
    return fn.slice(fn.decoders.image(encoded, **decoder), **crop)


def crop_while_decoding(encoded: Any, crop: dict[str, Any], decoder: dict[str, Any]) -> Any:
    """For the CPU: the same pixels, about a tenth sooner."""
    return fn.decoders.image_slice(encoded, **crop, **decoder)


def define_image_graph(
    transform: ImageSettings, encoded: Any, on_gpu: bool, train: bool, hardware_share: float, normalize: bool
) -> Any:
    """From encoded bytes to [height, width, channel] pixels, or [max patches, values]. Nothing here is random."""
    images = _define_pixels(transform, encoded, on_gpu, train, hardware_share, normalize)
    if not transform.max_patches:
        return images
    patches = fn.transpose(fn.reshape(images, shape=fn.external_source(name="patch_shape")), perm=[0, 2, 1, 3])
    return fn.pad(fn.reshape(patches, shape=[-1, 3 * transform.patch_size**2]), axes=[0], shape=[transform.max_patches])


def _define_pixels(
    transform: ImageSettings, encoded: Any, on_gpu: bool, train: bool, hardware_share: float, normalize: bool
) -> Any:
    """Normalised float32, or uint8."""
    # Pinning decoder threads would put those of every rank on the same first cores.
    decoder = {"device": "mixed", "hw_decoder_load": hardware_share, "affine": False} if on_gpu else {"device": "cpu"}
    decoder |= {"output_type": types.RGB, "jpeg_fancy_upsampling": True}
    bicubic = transform.interpolation == "bicubic"
    resampling = {"interp_type": types.INTERP_CUBIC if bicubic else types.INTERP_LINEAR, "antialias": True}
    mean, std = (transform.mean, transform.std) if normalize else ((0.0,) * 3, (1 / 255,) * 3)
    finishing: dict[str, Any] = {}

    if train:
        start, shape = _inputs("crop_start", "crop_shape").values()
        decode_crop = crop_after_decoding if on_gpu else crop_while_decoding
        images = decode_crop(encoded, {"start": start, "shape": shape, "axes": [0, 1]}, decoder)
        size = _inputs("size") if transform.max_patches else {"size": [float(side) for side in transform.shape]}
        images = fn.resize(images, **size, **resampling)
        if transform.color_jitter or transform.grayscale:
            images = fn.color_twist(images, **_inputs("brightness", "contrast", "saturation", "hue"))
        if transform.rotate:
            images = fn.rotate(images, keep_size=True, fill_value=0, **_inputs("angle"))
        if transform.flip:
            finishing = _inputs("mirror")
    elif transform.max_patches:
        images = fn.resize(fn.decoders.image(encoded, **decoder), **_inputs("size"), **resampling)
    else:
        images = fn.decoders.image(encoded, **decoder)
        images = fn.resize(images, **_inputs("roi_start", "roi_end", "size"), **resampling)
        if transform.resize_mode == "longest":
            fill = [(transform.fill_color / 255 - m) / s for m, s in zip(mean, std, strict=True)]
            # Just under a half puts an odd row of padding last, as open_clip does.
            centre = {"crop_pos_x": 0.4999, "crop_pos_y": 0.4999}
            finishing = {"crop": transform.shape, "out_of_bounds_policy": "pad", "fill_values": fill, **centre}

    if not normalize and not finishing:
        return images
    # Channels stay last: torch takes that as a view, and the patch embedding wants it so.
    return fn.crop_mirror_normalize(
        images,
        mean=[255 * value for value in mean],
        std=[255 * value for value in std],
        dtype=types.FLOAT if normalize else types.UINT8,
        output_layout="HWC",
        **finishing,
    )
