"""The published data sets that fsray knows by name: their layouts, splits, origins and terms."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fsray.fewshot.data.layouts import arrays, imagenet, known_layouts
from fsray.fewshot.data.layouts.known_layouts import Reader, folders_under


@dataclass(frozen=True)
class Download:
    url: str
    md5: str | None = None  # where torchvision records one
    name: str = ""  # where the address does not end in it
    copies: tuple[str, ...] = ()  # faster addresses, trusted only for the checksum
    used: Callable[[Iterable[str]], Callable[[str], bool]] | None = None  # of the names in it

    @property
    def file_name(self) -> str:
        return self.name or unquote(self.url.rpartition("/")[2])


@dataclass(frozen=True)
class SplitOrigin:
    """Where a split is published. `digest` is of its class names, whatever form they come in."""

    url: str  # with `{part}` where each part has a file of its own
    digest: str


@dataclass(frozen=True, kw_only=True)
class Known:
    classes: int
    images: int | None
    terms: str
    origin: str
    readers: tuple[Reader, ...] = ()  # tried before the general layouts
    folders: tuple[str, ...] = ()  # other names that its folder usually has
    downloads: tuple[Download, ...] = ()  # none if it needs a login
    gigabytes: float = 0  # to download, roughly
    trouble: str = ""  # why the download is expected to fail
    file_of_class: str | None = None  # a URL with `{name}`, where each class is a download
    split: SplitOrigin | None = None
    index_rule: bool = False
    all_test: bool = False  # every class is a test class
    numbered: bool = False  # its published split names classes by number
    train_classes: int | None = None  # set where base training must keep to the split

    @property
    def is_downloadable(self) -> bool:
        return bool(self.downloads or self.file_of_class) and not self.trouble


def by_hand_advice(name: str, data: Path) -> str:
    if name == "mini_imagenet":
        return (
            f"Get ImageNet from {_IMAGENET}, and put it in {data / 'imagenet'} as it comes. Then "
            f"`fsray data get {name}` or --download builds {name} from it."
        )
    return f"Get {name} from {KNOWN[name].origin}, and put it in {data / name} as it comes."


def _meta_dataset(name: str, digest: str) -> SplitOrigin:
    folder = (
        f"{_GITHUB}/google-research/meta-dataset/1676095/meta_dataset/dataset_conversion/splits"
    )
    return SplitOrigin(f"{folder}/{name}_splits.json", digest)


_GITHUB = "https://raw.githubusercontent.com"
_VGG = "https://www.robots.ox.ac.uk/~vgg/data"
_OMNIGLOT = f"{_GITHUB}/brendenlake/omniglot/master/python"
_CUB = (Download("https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"),)
_HUB = "https://huggingface.co/datasets"
_ISIC = "https://isic-archive.s3.amazonaws.com/challenges/2018/ISIC2018_Task3_Training"
_NIH = "https://nihcc.box.com/shared/static"
_CHESTX_ARCHIVES = (
    *("vfk49d74nhbxq3nqjg0900w5nvkorp5c", "i28rlmbvmfjbl8p2n3ril0pptcmcu9d1"),
    *("f1t00wrtdk94satdfb9olcolqx20z2jp", "0aowwzs5lhjrceb3qp67ahp0rd1l1etg"),
    *("v5e3goj22zr6h8tzualxfsqlqaygfbsn", "asi7ikud9jwnkrnkj99jnpfkjdes7l6l"),
    *("jn1b4mw4n6lnh74ovmcjb8y48h8xj07n", "tvpxmn7qyrgl0w8wfh9kqfjskv6nmm1j"),
    *("upyy3ml7qdumlgk2rfcvlb9k6gvqq2pj", "l6nilvfa9cg3s28tqv1qc1olm3gnz54p"),
    *("hhq8fkdgvcari67vfhs7ppg2w6ni4jze", "ioqwiy20ihqwyr8pf4c24eazhh281pbu"),
)
_IMAGENET = "image-net.org, or Kaggle's imagenet-object-localization-challenge"

KNOWN = {
    "mini_imagenet": Known(
        classes=100,
        images=60_000,
        terms="non-commercial",
        origin=_IMAGENET,
        readers=(arrays.mini_imagenet_caches, imagenet.mini),
        folders=("miniImagenet", "mini-imagenet", "mini_imagenet_full_size"),
        split=SplitOrigin(
            f"{_GITHUB}/twitter-research/meta-learning-lstm/0cffa24/data/miniImagenet/{{part}}.csv",
            "688812fa5e7544ba",
        ),
        train_classes=64,
    ),
    "imagenet": Known(
        classes=1000,
        images=1_281_167,
        terms="non-commercial",
        origin=_IMAGENET,
        readers=(imagenet.training,),
    ),
    "imagenet_val": Known(
        classes=1000,
        images=50_000,
        terms="non-commercial",
        origin=_IMAGENET,
        readers=(imagenet.validation, folders_under("val")),
        folders=("imagenet",),
    ),
    "cifar_fs": Known(
        classes=100,
        images=60_000,
        gigabytes=0.17,
        terms="attribution",
        origin="cs.toronto.edu/~kriz/cifar.html",
        folders=("cifar-100-python",),
        downloads=(
            Download(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "eb9058c3a382ffc7106e4002c42a8d85",
                copies=(f"{_HUB}/nakroy/cifar100-python/resolve/main/cifar-100-python.tar.gz",),
            ),
        ),
        split=SplitOrigin(
            f"{_GITHUB}/tristandeleu/pytorch-meta/d55d89e/torchmeta/datasets/assets/cifar100/cifar-fs/{{part}}.json",
            "ac17a59c8e8d42b9",
        ),
        train_classes=64,
    ),
    "eurosat": Known(
        classes=10,
        images=27_000,
        gigabytes=0.09,
        terms="MIT",
        origin="madm.dfki.de/files/sentinel/EuroSAT.zip",
        folders=("EuroSAT",),
        downloads=(
            Download(
                "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
                "c8fa014336c82ac7804f0398fcb19387",
            ),
        ),
    ),
    "crop_diseases": Known(
        classes=38,
        images=43_456,
        terms="attribution, non-commercial",
        origin="Kaggle's saroz014/plant-disease",
        readers=(known_layouts.crop_diseases,),
        folders=("plant-disease",),
    ),
    "isic": Known(
        classes=7,
        images=10_015,
        gigabytes=2.8,
        terms="CC BY-NC",
        origin="challenge.isic-archive.com/data (2018, task 3: input, ground truth and lesions)",
        folders=("ISIC", "ISIC2018"),
        readers=(known_layouts.folders_by_file_name(),),
        downloads=(
            Download(f"{_ISIC}_GroundTruth.zip"),
            Download(f"{_ISIC}_Input.zip"),
            Download(f"{_ISIC}_LesionGroupings.csv"),
        ),
    ),
    "chestx": Known(
        classes=7,
        images=25_848,
        gigabytes=45,
        terms="attribution",
        origin="nihcc.app.box.com/v/ChestXray-NIHCC, or Kaggle's nih-chest-xrays/data",
        folders=("chestX", "ChestX"),
        readers=(known_layouts.folders_by_file_name(known_layouts.CHESTX_EDIT),),
        downloads=(
            # NIH has no direct address for the labels.
            Download(
                f"{_HUB}/alkzar90/NIH-Chest-X-ray-dataset/resolve/main/data/Data_Entry_2017_v2020.csv"
            ),
            *(
                Download(f"{_NIH}/{code}.gz", name=f"images_{number:03}.tar.gz")
                for number, code in enumerate(_CHESTX_ARCHIVES, 1)
            ),
        ),
    ),
    "cub": Known(
        classes=200,
        images=11_788,
        gigabytes=1.2,
        terms="non-commercial",
        origin="Caltech's CUB_200_2011.tgz",
        readers=(folders_under("images"),),
        folders=("CUB_200_2011",),
        downloads=_CUB,
        index_rule=True,
    ),
    "birds": Known(
        classes=200,
        images=11_788,
        gigabytes=1.2,
        terms="non-commercial",
        origin="Caltech's CUB_200_2011.tgz",
        readers=(folders_under("images"),),
        downloads=_CUB,
        split=_meta_dataset("cu_birds", "4db8bfaea11ee967"),
    ),
    "cars": Known(
        classes=196,
        images=8_144,
        terms="research",
        origin="a copy of Stanford Cars (cars_train and devkit); its own site is offline",
        folders=("stanford_cars",),
        index_rule=True,
    ),
    "places": Known(
        classes=365,
        images=73_000,
        gigabytes=25,
        terms="non-commercial",
        origin="data.csail.mit.edu/places/places365",
        readers=(known_layouts.places,),
        folders=("places365_standard",),
        downloads=(
            Download(
                "http://data.csail.mit.edu/places/places365/places365standard_easyformat.tar",
                used=known_layouts.used_of_places,
            ),
        ),
        index_rule=True,
    ),
    "plantae": Known(
        classes=200,
        images=None,
        gigabytes=120,
        terms="non-commercial",
        origin="iNaturalist 2018 (visipedia/inat_comp)",
        readers=(known_layouts.plantae,),
        folders=("train_val2018",),
        downloads=(
            Download(
                "https://ml-inat-competition-datasets.s3.amazonaws.com/2018/train_val2018.tar.gz",
                "b1c6952ce38f31868cc50ea72d066cc3",
                used=known_layouts.used_of_plantae,
            ),
        ),
        index_rule=True,
    ),
    "omniglot": Known(
        classes=1623,
        images=32_460,
        gigabytes=0.016,
        terms="MIT",
        origin="github.com/brendenlake/omniglot",
        folders=("omniglot-py",),
        downloads=(
            Download(f"{_OMNIGLOT}/images_background.zip", "68d2efa1b9178cc56df9314c21c6e718"),
            Download(f"{_OMNIGLOT}/images_evaluation.zip", "6b91aef0f799c5bb55b94e3f2daec811"),
        ),
    ),
    "aircraft": Known(
        classes=100,
        images=10_000,
        gigabytes=2.8,
        terms="non-commercial",
        origin=f"{_VGG}/fgvc-aircraft",
        folders=("fgvc-aircraft-2013b",),
        downloads=(Download(f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"),),
        split=_meta_dataset("aircraft", "efaa4c5a921ffe3b"),
    ),
    "dtd": Known(
        classes=47,
        images=5_640,
        gigabytes=0.63,
        terms="research",
        origin=f"{_VGG}/dtd",
        readers=(folders_under("images"),),
        downloads=(
            Download(f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz", "fff73e5086ae6bdbea199a49dfb8a4c1"),
        ),
        split=_meta_dataset("dtd", "c115f484e87f94cd"),
    ),
    "quickdraw": Known(
        classes=345,
        images=345 * arrays.QUICKDRAW_PER_CLASS,
        gigabytes=0.28,
        terms="CC BY 4.0",
        origin="Google's bucket quickdraw_dataset/full/numpy_bitmap",
        readers=(arrays.quickdraw,),
        file_of_class="https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap/{name}.npy",
        split=_meta_dataset("quickdraw", "26c4ec03ebfa9baa"),
    ),
    "fungi": Known(
        classes=1394,
        images=89_760,
        gigabytes=13,
        terms="non-commercial",
        origin="a copy of FGVCx Fungi 2018 (fungi_train_val.tgz and train_val_annotations.tgz)",
        trouble="Its host, labs.gbif.org, has refused downloads since December 2024.",
        readers=(known_layouts.fungi,),
        downloads=(
            Download("https://labs.gbif.org/fgvcx/2018/fungi_train_val.tgz"),
            Download("https://labs.gbif.org/fgvcx/2018/train_val_annotations.tgz"),
        ),
        split=_meta_dataset("fungi", "8ba4fb16f2aa0a5c"),
        numbered=True,
    ),
    "flowers102": Known(
        classes=102,
        images=8_189,
        gigabytes=0.35,
        terms="not stated",
        origin=f"{_VGG}/flowers/102",
        folders=("flowers-102",),
        downloads=(
            Download(f"{_VGG}/flowers/102/102flowers.tgz", "52808999861908f626f3c1f4e79d11fa"),
            Download(f"{_VGG}/flowers/102/imagelabels.mat", "e0620be6f572b9609742df49c70aed4d"),
        ),
        split=_meta_dataset("vgg_flower", "b0faca34f1bfb15b"),
        numbered=True,
    ),
    "gtsrb": Known(
        classes=43,
        images=39_209,
        gigabytes=0.28,
        terms="attribution",
        origin="benchmark.ini.rub.de",
        readers=(folders_under("Final_Training", "Training", "Train"),),
        folders=("GTSRB",),
        downloads=(
            Download(
                "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/GTSRB_Final_Training_Images.zip"
            ),
        ),
        numbered=True,
        all_test=True,
    ),
    "mscoco": Known(
        classes=80,
        images=860_001,
        gigabytes=20,
        terms="CC BY 4.0; Flickr's terms",
        origin="cocodataset.org",
        folders=("coco",),
        downloads=(
            Download("http://images.cocodataset.org/zips/train2017.zip"),
            Download("http://images.cocodataset.org/annotations/annotations_trainval2017.zip"),
        ),
        split=_meta_dataset("mscoco", "0c494aae1af5487b"),
    ),
}
