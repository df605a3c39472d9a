"""The published data sets that fsray knows by name: their layouts, splits, origins and terms."""

from dataclasses import dataclass

from fsray.data.layouts import arrays, known_layouts
from fsray.data.layouts.known_layouts import Reader, folders_under


@dataclass(frozen=True)
class Download:
    url: str
    md5: str | None = None  # where torchvision records one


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
    file_of_class: str | None = None  # a URL with `{name}`, where each class is a download
    split: SplitOrigin | None = None
    index_rule: bool = False
    all_test: bool = False  # every class is a test class
    numbered: bool = False  # its published split names classes by number
    train_classes: int | None = None  # set where base training must keep to the split

    @property
    def is_downloadable(self) -> bool:
        return bool(self.downloads or self.file_of_class)


def _meta_dataset(name: str, digest: str) -> SplitOrigin:
    folder = (
        f"{_GITHUB}/google-research/meta-dataset/1676095/meta_dataset/dataset_conversion/splits"
    )
    return SplitOrigin(f"{folder}/{name}_splits.json", digest)


_GITHUB = "https://raw.githubusercontent.com"
_VGG = "https://www.robots.ox.ac.uk/~vgg/data"
_OMNIGLOT = f"{_GITHUB}/brendenlake/omniglot/master/python"
_CUB = (Download("https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"),)
_IMAGENET = "image-net.org, or Kaggle's imagenet-object-localization-challenge"

KNOWN = {
    "mini_imagenet": Known(
        classes=100,
        images=60_000,
        terms="non-commercial",
        origin=_IMAGENET,
        readers=(arrays.mini_imagenet_caches, known_layouts.mini_imagenet_lists),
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
        readers=(folders_under("train"),),
    ),
    "imagenet_val": Known(
        classes=1000,
        images=50_000,
        terms="non-commercial",
        origin=_IMAGENET,
        readers=(known_layouts.imagenet_validation, folders_under("val")),
        folders=("imagenet",),
    ),
    "cifar_fs": Known(
        classes=100,
        images=60_000,
        terms="attribution",
        origin="cs.toronto.edu/~kriz/cifar.html",
        folders=("cifar-100-python",),
        downloads=(
            Download(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "eb9058c3a382ffc7106e4002c42a8d85",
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
        readers=(folders_under("train"),),
        folders=("plant-disease",),
    ),
    "isic": Known(
        classes=7,
        images=10_015,
        terms="CC BY-NC",
        origin="challenge.isic-archive.com/data (2018, task 3: training input and ground truth)",
        folders=("ISIC", "ISIC2018"),
        readers=(known_layouts.folders_by_file_name(),),
    ),
    "chestx": Known(
        classes=7,
        images=25_848,
        terms="attribution",
        origin="Kaggle's nih-chest-xrays/data",
        folders=("chestX", "ChestX"),
        readers=(known_layouts.folders_by_file_name(known_layouts.CHESTX_EDIT),),
    ),
    "cub": Known(
        classes=200,
        images=11_788,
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
        terms="non-commercial",
        origin="data.csail.mit.edu/places/places365",
        readers=(known_layouts.places,),
        folders=("places365_standard",),
        downloads=(
            Download("http://data.csail.mit.edu/places/places365/places365standard_easyformat.tar"),
        ),
        index_rule=True,
    ),
    "plantae": Known(
        classes=200,
        images=None,
        terms="non-commercial",
        origin="iNaturalist 2018 (visipedia/inat_comp)",
        readers=(known_layouts.plantae,),
        folders=("train_val2018",),
        downloads=(
            Download(
                "https://ml-inat-competition-datasets.s3.amazonaws.com/2018/train_val2018.tar.gz",
                "b1c6952ce38f31868cc50ea72d066cc3",
            ),
        ),
        index_rule=True,
    ),
    "omniglot": Known(
        classes=1623,
        images=32_460,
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
        terms="non-commercial",
        origin=f"{_VGG}/fgvc-aircraft",
        folders=("fgvc-aircraft-2013b",),
        downloads=(Download(f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"),),
        split=_meta_dataset("aircraft", "efaa4c5a921ffe3b"),
    ),
    "dtd": Known(
        classes=47,
        images=5_640,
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
        terms="CC BY 4.0",
        origin="Google's bucket quickdraw_dataset/full/numpy_bitmap",
        readers=(arrays.quickdraw,),
        file_of_class="https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap/{name}.npy",
        split=_meta_dataset("quickdraw", "26c4ec03ebfa9baa"),
    ),
    "fungi": Known(
        classes=1394,
        images=89_760,
        terms="non-commercial",
        origin="labs.gbif.org/fgvcx/2018",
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
