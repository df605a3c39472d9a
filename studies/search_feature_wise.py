"""Hand-tuned against searched against learned: Optuna looks for the θγ and θβ that Tseng et al.
(2020) set by hand or learn. `--set search=blocks` gives each block its own, and
`--set search=every_arm` also tunes every arm's rates, each with the same budget."""

from fsray import Claim, Range, Search, Study
from fsray.presets import FT_DEMO, FT_PAPER, FT_SMALL

FT, FT_STAR, SEARCHED, LFT = (
    {"feature_wise": name} for name in ("ft", "ft_star", "searched", "lft")
)


def over(*blocks: str, with_rate: bool = False) -> Search:
    def point(gamma: object, beta: object) -> dict[str, object]:
        return {f"ft.gamma{b}": gamma for b in blocks} | {f"ft.beta{b}": beta for b in blocks}

    space = dict.fromkeys(point(0, 0), Range(0, 1.2))
    first = [point(0.3, 0.5), point(1, 1), point(0, 0)]
    if with_rate:
        space["episodic.lr"] = Range(1e-4, 1e-2, log=True)
        first = [each | {"episodic.lr": 1e-3} for each in first]
    return Search(space, arm=SEARCHED, first=first)


study = Study(
    "search_feature_wise",
    question="Does a search for θ match learning it, and at what cost?",
    axes={"feature_wise": ["none", "ft", "ft_star", "searched", "lft"], "method": ["relationnet"]},
    baseline={"feature_wise": "none"},
    search={
        "global": over(""),
        "blocks": over("_1", "_2", "_3", "_4"),
        "every_arm": [over("", with_rate=True), Search("auto")],
    },
    claims=[
        Claim("FT beats FT*", FT, FT_STAR),
        Claim("LFT beats FT", LFT, FT),
        Claim("LFT beats the best point of a search", LFT, SEARCHED),
    ],
    published=["feature_wise_table5"],  # its 5-way rows
    # A trial trains without the last of the seen domains, and is scored on that one.
    presets={
        "demo": {
            **FT_DEMO,
            "source": "glyphs+glyphs_faded+digits",
            "episodic.epochs": 4,
            "episodic.validation_episodes": 8,
            "search.trials": 8,
            "seed": [0, 1, 2],
        },
        "small": {
            **FT_SMALL,
            "source": "cifar_fs+cub+dtd+gtsrb",
            "search.trials": 16,
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **FT_PAPER,
            "source": "mini_imagenet+cars+places+plantae",
            "search.trials": 32,
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
