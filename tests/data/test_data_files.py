"""Image folders and .npz files as people have them."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from support.image_folders import classifier, fill, reader, values
from torch import nn

from amc.envs.adapters import Adapter, rebuild, resolve
from amc.errors import AmcError

GREY = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


def named(name):
    return rebuild({"model": name}, None, pretrained=False)


@pytest.mark.parametrize(
    "name",
    [
        "timm:mobilenetv2_100.ra_in1k",
        "timm:resnet18.a1_in1k",
        "timm:convnext_tiny.fb_in22k_ft_in1k_384",  # squashed, not cropped
        "torchvision:mobilenet_v2",
        "torchvision:resnet18",
        "torchvision:efficientnet_b1.IMAGENET1K_V2",
    ],
)
def test_pixels_equal_the_librarys_own_transform(name, tmp_path):
    library, model = name.split(":")
    if library == "timm":
        config = timm.models.get_pretrained_cfg(model).to_dict()
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, config))
    else:
        model, _, tag = model.partition(".")
        transform = torchvision.models.get_model_weights(model)[tag or "DEFAULT"].transforms()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8))
    image.save(tmp_path / "a.png")
    assert torch.equal(named(name).samples(tmp_path).batch()[0], transform(image))


def test_every_encoding_of_a_picture_gives_the_same_input(tmp_path):
    image = Image.fromarray(GREY)
    image.save(tmp_path / "grey.PNG")
    image.convert("RGBA").save(tmp_path / "with alpha é.png")
    image.convert("P").save(tmp_path / "palette.gif")
    image.convert("CMYK").save(tmp_path / "cmyk.tiff")
    image.convert("RGB").save(tmp_path / "plain.bmp")
    image.save(tmp_path / "lossless.webp", lossless=True)
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    expected = torch.from_numpy(GREY).expand(8, 3, 8, 8) / 255
    assert torch.equal(classifier().samples(tmp_path).batch(), expected)


def test_transparent_pixels_are_white_whatever_lies_under_them(tmp_path, recwarn):
    hidden, ink = GREY < 100, Image.fromarray(GREY)
    alpha = Image.fromarray(np.where(hidden, 0, 255).astype(np.uint8))
    Image.merge("LA", [ink, alpha]).save(tmp_path / "grey.png")
    Image.merge("RGBA", [ink] * 3 + [alpha]).save(tmp_path / "colour.webp", lossless=True)
    ink.convert("P").save(tmp_path / "palette.png", transparency=bytes(100) + b"\xfe\xff")
    keyed = Image.fromarray(GREY * ~hidden)
    keyed.save(tmp_path / "keyed.png", transparency=0)
    keyed.convert("P").save(tmp_path / "keyed.gif", transparency=0)
    found = classifier().samples(tmp_path).batch() * 255
    expected = torch.from_numpy(np.where(hidden, 255, GREY)).expand(5, 3, 8, 8).float()
    torch.testing.assert_close(found, expected, atol=1.01, rtol=0)
    assert not recwarn


def test_jpegs_from_printers_and_phones(tmp_path):
    picture = Image.new("RGB", (32, 32), (200, 30, 30))
    picture.paste((20, 60, 220), (0, 0, 16, 32))
    picture.convert("CMYK").save(tmp_path / "cmyk.JPG", quality=100)
    picture.save(tmp_path / "progressive.jfif", "JPEG", quality=100, progressive=True)
    exif = Image.Exif()
    exif[0x0112] = 8  # to be shown turned anticlockwise
    picture.rotate(-90).save(tmp_path / "turned.jpeg", quality=100, exif=exif)
    found = resolve(nn.Identity(), input_size=32, mean=0, std=1).samples(tmp_path).batch() * 255
    expected = torch.tensor([[20.0, 200], [60, 30], [220, 30]]).expand(3, 3, 2)
    torch.testing.assert_close(found[:, :, 8, [4, 28]], expected, atol=3, rtol=0)


def test_clutter_and_links_do_not_shift_classes(tmp_path):
    root = fill(tmp_path / "data", "ant/1.png", "ant/more/2.png", "../elsewhere/3.png", "cat/4.png")
    fill(root, ".cache/5.png", "__MACOSX/6.png", "ant/._1.png", ".DS_Store", "cat/Thumbs.db")
    (root / "bee").symlink_to(tmp_path / "elsewhere")
    (root / "cat/loop").symlink_to(root)
    samples = classifier().samples(str(root))
    x, y = samples.batch()
    assert (values(x), y.tolist(), samples.notes) == ([0, 1, 2, 3], [0, 0, 1, 2], [])


def test_an_empty_class_keeps_its_number(tmp_path):
    (fill(tmp_path, "a/1.png", "c/2.png") / "b").mkdir()
    assert classifier().samples(tmp_path).batch()[1].tolist() == [0, 2]


def test_wordnet_ids_are_mapped_for_imagenet_models(tmp_path):
    fill(tmp_path, "n01443537/goldfish.png", "n15075141/toilet tissue.png")
    assert classifier(1000).samples(tmp_path).batch()[1].tolist() == [1, 999]


@pytest.mark.parametrize(
    ("names", "classes", "reason"),
    [
        (["a/1.png", "b/1.png"], 3, "2 of them"),
        (["n01443537/1.png", "n15075141/1.png"], 10, "2 of them"),
        (["n01443537/1.png", "dog/1.png"], 1000, "dog"),
        (["a/1.png", "b/1.png", "loose.png"], 2, "outside"),
        (["a/1.png", "b/1.png"], 1, "not a classifier"),
        ([f"{i}/1.png" for i in range(11)], 11, "more than one way"),
    ],
)
def test_folders_that_do_not_match_give_no_labels(names, classes, reason, tmp_path):
    samples = classifier(classes).samples(fill(tmp_path, *names))
    assert samples.batch().shape == (len(names), 3, 8, 8)
    assert reason in samples.notes[0]


def test_a_whole_data_set_gives_train_or_val(tmp_path):
    fill(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png", "val/b/1.png")
    assert values(classifier(2).samples(tmp_path).batch()[0]) == [0, 1]
    assert values(classifier(2).samples(tmp_path, test=True).batch()[0]) == [2, 3]


@pytest.mark.parametrize("given", ["", "val"])
def test_val_is_numbered_as_train_is(given, tmp_path):
    fill(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png")
    assert classifier().samples(tmp_path / given, test=True).batch()[1].tolist() == [0, 2]
    samples = classifier().samples(fill(tmp_path, "val/d/1.png") / given, test=True)
    assert samples.batch().shape == (3, 3, 8, 8) and "d is none of" in samples.notes[-1]


@pytest.mark.parametrize(
    ("names", "learned"),
    [
        (["apple", "e\u0301clair", "fig"], [0, 2, 1]),  # trained where é is one character
        (["apple", "e\u0301clair", "fig"], [0, 1, 2]),
        (["1", "2", "10"], [0, 1, 2]),
        (["1", "2", "10"], [0, 2, 1]),
    ],
)
def test_the_model_settles_an_order_that_is_in_doubt(names, learned, tmp_path):
    fill(tmp_path, *(f"{name}/{i}.png" for name in names for i in range(3)))
    answers = np.repeat(learned, 3).tolist()
    x, y = reader(answers).samples(tmp_path).batch()
    assert len(y) == 9 and y.tolist() == [answers[int(v)] for v in values(x)]


def test_decomposed_names_sort_and_match_as_composed_ones(tmp_path):
    names = ["train/a/1.png", "train/caf\xe9/1.png", "val/cafe\u0301/f.png"]
    fill(tmp_path, *names, "val/cafe\u0301/e\u0301.png")
    x, y = classifier(2).samples(tmp_path, test=True).batch()
    assert (values(x), y.tolist()) == ([2, 3], [1, 1])


def test_splits_are_not_classes(tmp_path):
    fill(tmp_path, "test/1.png", "val/1.png")
    assert values(classifier(2).samples(tmp_path).batch()) == [1]


def test_train_may_be_a_class(tmp_path):
    fill(tmp_path, "bus/1.png", "train/1.png")
    assert classifier(2).samples(tmp_path).batch()[1].tolist() == [0, 1]


def test_a_decoded_image_is_kept(tmp_path):
    samples = classifier().samples(fill(tmp_path, "a.png", "b.png"))
    first = samples.batch()
    (tmp_path / "b.png").unlink()
    assert torch.equal(samples.batch(), first)


def test_preprocessing_is_never_guessed(tmp_path):
    with pytest.raises(AmcError, match="give --mean, --std"):
        resolve(nn.Identity(), input_size=8).samples(fill(tmp_path, "a.png"))


def test_an_adapters_transform_is_used(tmp_path):
    class Mine(Adapter):
        def build(self):
            return nn.Linear(1, 2)

        def transform(self, image):
            return torch.tensor([image.getpixel((0, 0))[0] + 0.5])

    x, y = resolve(Mine()).samples(fill(tmp_path, "a/1.png", "b/1.png")).batch()
    assert (x.tolist(), y.tolist()) == ([[0.5], [1.5]], [0, 1])


@pytest.mark.parametrize(
    ("name", "shape"), [("lenet5", (28, 28)), ("resnet20", (32, 32, 3)), ("resnet20", (40, 50))]
)
def test_npz_equals_the_same_images_in_files(name, shape, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    for i, pixels in enumerate(x):
        Image.fromarray(pixels).save(tmp_path / f"{i}.png")
    np.savez(tmp_path / "data.npz", x=x, y=np.array([[9], [0], [4]], np.uint8))
    inputs, labels = named(name).samples(tmp_path / "data.npz")[[2, 0]].batch()
    assert torch.equal(inputs, named(name).samples(tmp_path)[[2, 0]].batch())
    assert labels.tolist() == [4, 9]


def test_npz_floats_are_inputs_and_foreign_labels_are_dropped(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 1, 28, 28))
    np.savez(tmp_path / "data.npz", x=x, y=[1, 5, 10])
    samples = named("lenet5").samples(tmp_path / "data.npz")
    assert torch.equal(samples.batch(), torch.from_numpy(x).float())
    assert "preprocessed" in samples.notes[0] and "from 1 to 10" in samples.notes[1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": np.zeros(3)}, "it has pictures"),
        ({"x_train": [0], "x_test": [0]}, "may be x_train or x_test"),
        ({"x": np.zeros((2, 1, 200_000), np.uint8)}, "so thin"),
        ({"x": np.zeros((2, 3, 32, 32), np.uint8)}, r"\(N, H, W, C\)"),
        ({"x": np.zeros((2, 32, 32, 3), np.int64)}, "not int64"),
        ({"x": np.zeros((2, 32, 32, 3))}, r"must be \(3, 32, 32\)"),
        ({"x": np.full((2, 3, 32, 32), 0.5)}, "never negative"),
        ({"x": np.full((2, 3, 32, 32), np.nan)}, "NaN"),
        ({"x": np.zeros((2, 32, 32), np.uint8), "y": [0]}, "for 2 samples"),
        ({"x": np.array([{}, {}])}, "cannot read"),
    ],
)
def test_bad_npz(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(AmcError, match=message):
        named("resnet20").samples(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "no such"), ("", "no images"), ("a.txt", "or an .npz"), ("a.npz", "cannot read")],
)
def test_bad_paths(name, message, tmp_path):
    for file in ("a.txt", "a.npz"):
        (tmp_path / file).write_text("text")
    with pytest.raises(AmcError, match=message):
        classifier().samples(tmp_path / name)


@pytest.mark.parametrize("beside", ["masks/1.png", "Labels/1.png", "annotations/a/1.png"])
@pytest.mark.parametrize("home", ["", "train/"])
def test_masks_beside_the_images_are_not_read(tmp_path, home, beside):
    fill(tmp_path, f"{home}images/1.png", f"{home}images/2.png", home + beside)
    samples = resolve(nn.Identity(), input_size=8, mean=0, std=1).samples(tmp_path)
    assert values(samples.batch()) == [0, 1] and "images is read" in samples.notes[-1]


def test_folders_of_text_beside_the_images_are_no_classes(tmp_path):
    for name in ("labels", "annotations"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text("0")
    samples = classifier().samples(fill(tmp_path, "images/1.png", "images/2.png"))
    assert values(samples.batch()) == [0, 1] and "images is read" in samples.notes[-1]


def test_classes_may_be_called_images_and_labels(tmp_path):
    samples = classifier().samples(fill(tmp_path, "images/1.png", "labels/1.png", "text/1.png"))
    assert samples.batch()[1].tolist() == [0, 1, 2] and not samples.notes
