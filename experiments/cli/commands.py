"""The command line. Its imports are lazy, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated
lazy from importlib import metadata

import typer
lazy import yaml

from captionrl.errors import UserError
from captionrl.runtime.allocator import keep_freed_memory
from captionrl.runtime.progress import notice
from experiments.cli.console import paths_and_keys, show, working
from experiments.runs.finding import RUNS_DIR, find_run, name_run
from experiments.training.supervision import supervised
lazy from captionrl.images.attention_picture import draw_explanation
lazy from captionrl.images.loading import find_images, is_image_name
lazy from captionrl.metrics.scores import parse_metrics
lazy from datamodules.sources.dataset import DEFAULT_CACHE_DIR
lazy from datamodules.sources.image_lists import is_image_list
lazy from datamodules.sources.summary import summarise
lazy from experiments.ablation.command import describe_plan, features_left, plan_as_json, prepare_study
lazy from experiments.ablation.power import describe_power, estimate_power
lazy from experiments.ablation.running import run_study
lazy from experiments.cli.dashboard import save_dashboard
lazy from experiments.cli.summaries import comparison_table, score_table, search_summary, training_summary
lazy from experiments.config.keys import apply, parse_arguments
lazy from experiments.config.plan import plan
lazy from experiments.evaluation import split_scores
lazy from experiments.evaluation.agreement import measure_agreement
lazy from experiments.evaluation.inference import load_captioner
lazy from experiments.evaluation.submission import caption_list
lazy from experiments.exporting.command import export_run
lazy from experiments.report.command import report_runs
lazy from experiments.report.exports import as_json_value, as_text
lazy from experiments.runs.cleaning import CleanKeys, find_removable
lazy from experiments.runs.listing import list_runs, runs_table
lazy from experiments.runs.removal import describe_cleaning
lazy from experiments.scoring import score_files, write_per_image
lazy from experiments.search import search_settings
lazy from experiments.tables import table
lazy from experiments.training.folders import kept_start
lazy from experiments.training.preview import describe_preview, preview
lazy from experiments.training.runner import Runner
lazy from experiments.training.runner import train as train_stages

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[
    Path,
    typer.Argument(help="A stage's folder or name, a recipe for its latest run, or a checkpoint.", show_default=False),
]
Keys = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)]
PlanOnly = Annotated[bool, typer.Option("--plan", help="Print the plan and the disk space, and train nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def _show_version(asked: bool) -> None:
    if asked:
        show(f"captionrl {metadata.version('captionrl')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train image captioners with reinforcement learning."""


@app.command(context_settings={"ignore_unknown_options": True})
def train(
    recipe: Annotated[str, typer.Argument(help="A name, such as rl-mlpr, rl-haf or rl-scst, or a YAML file.")],
    keys: Keys = None,
    plan_only: PlanOnly = False,
    as_json: Json = False,
) -> None:
    """Train a recipe. Runs the stages that it lacks, and reuses those that are finished."""
    if plan_only:
        with working():
            planned = preview(plan(recipe, parse_arguments(keys or ())))
        return show(planned if as_json else describe_preview(planned))
    with working():
        outcomes = train_stages(recipe, parse_arguments(keys or ()))
    stages = [
        {
            "name": each.stage.name,
            "dir": str(each.folder.path.absolute()),
            "reused": each.reused,
            "val": each.result["val"],
            "kept_start": kept_start(each.result),
        }
        for each in outcomes
    ]
    show({"stages": stages} if as_json else training_summary(recipe, outcomes))


@app.command()
def ablate(
    study: Annotated[str, typer.Argument(help="A name, such as rewards, baselines, mlpr or haf, or a YAML file.")],
    keys: Keys = None,
    plan_only: PlanOnly = False,
    as_json: Json = False,
) -> None:
    """Run a study. Trains its rows over several seeds, and says which of them really differ from their controls.

    Beside the keys of `train`, it takes rows=A,B and seeds=0,1,2 and jobs=N and split=val and resolution=0.01.
    """
    with working():
        design, slots = prepare_study(study, parse_arguments(keys or ()))
        features, power = (features_left(design), estimate_power(design)) if plan_only else ([], [])
    if plan_only and as_json:
        return show(plan_as_json(design, features) | {"power": [each._asdict() for each in power]})
    if plan_only:
        return show(describe_plan(design, slots, features) + describe_power(power))
    with working():
        finished = run_study(design, slots)
    if finished:
        show(as_json_value(finished.results) if as_json else as_text(finished.results))
        notice(f"\nThe report is in {design.folder / 'report.html'}, with Markdown, LaTeX and CSV tables beside it.")
        finished.require_no_failure()


@app.command()
def search(
    recipe: Annotated[str, typer.Argument(help="A name, such as rl-scst, or a YAML file.")],
    keys: Keys = None,
    as_json: Json = False,
) -> None:
    """Search for settings. Trains the last stage trials=20 times, and chooses by the validation score.

    Beside the keys of `train`, it takes ranges: samples=2..16, optimiser.lr=log:1e-5..1e-3, baseline=one-of:a,b.
    """
    with working():
        found = search_settings(recipe, parse_arguments(keys or ()))
    show(found if as_json else search_summary(found))


@app.command()
def report(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="RUN", help="A study, or stages' folders with the control first, and any KEY=VALUE."),
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .html, .md, .tex or .csv file; may be repeated. Default: report.html."),
    ] = None,
    images: Annotated[int | None, typer.Option(min=0, help="In the gallery. Default: 48.")] = None,
    as_json: Json = False,
) -> None:
    """Write a report. It is one page that needs no network, with the table, the intervals, the curves and a gallery."""
    with working():
        outputs = output or [Path("report.html")]
        results = report_runs(*paths_and_keys(arguments, "study or stage's folder"), outputs, images)
    show(as_json_value(results) if as_json else as_text(results))
    notice(f"\nThe report is in {', '.join(map(str, outputs))}")


@app.command()
def runs(runs_dir: Annotated[Path, typer.Argument()] = RUNS_DIR, as_json: Json = False) -> None:
    """List the stages that were run. Each has its data, state, score, age, size and the keys that set it apart."""
    with working():
        found = list_runs(runs_dir.expanduser())
    show(list(map(vars, found)) if as_json else runs_table(found))
    for record in sorted(runs_dir.expanduser().glob("studies/*/study.json")):
        notice(f"A study is in {record.parent}")


@app.command()
def name(run: Run, name: Annotated[str, typer.Argument(show_default=False)]) -> None:
    """Give a run a name. Every command then takes it in place of the folder."""
    link = name_run(run, name)
    show(f"{link} now stands for {link.readlink()}")


@app.command()
def clean(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="Only these stages or studies; or any KEY=VALUE.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Remove them. Without it, they are only listed.")] = False,
    as_json: Json = False,
) -> None:
    """Free disk space. Lists stopped runs and unused caches, and with older_than=DAYS all old runs without a name."""
    with working():
        named, overrides = paths_and_keys(arguments or [], wanted=None)
        found = find_removable(named, apply(CleanKeys, overrides))
        for each in found if yes else ():
            if not each.kept_because:
                each.remove()
    rows = [
        {"path": str(each.path), "kind": each.kind, "bytes": each.bytes, "kept_because": each.kept_because or None}
        for each in found
    ]
    show({"removed": yes, "folders": rows} if as_json else describe_cleaning(found, yes))


@app.command()
def prepare(keys: Keys = None) -> None:
    """Download, check and extract the data. The features are those that recipe=NAME needs (rl-mlpr by default)."""
    with working():
        overrides = parse_arguments(keys or ())
        data = Runner(plan(overrides.pop("recipe", "rl-mlpr"), overrides)).prepare()
    show(f"{len(data.images):,} images and {len(data.corpus.vocabulary.words):,} words are ready: {data.store.folder}")


@app.command()
def inspect(
    annotations: Annotated[str, typer.Argument(help="An annotation file, or a data set's folder.")],
    cache: Annotated[str | None, typer.Argument(metavar="cache_dir=PATH", show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """Describe a data set. Prints counts, splits, caption lengths and anything missing."""
    key, _, cache_dir = (cache or f"cache_dir={DEFAULT_CACHE_DIR}").partition("=")
    if key != "cache_dir" or not cache_dir:
        raise UserError(f"After the data, inspect takes only cache_dir=PATH, and not {cache}.")
    with working():
        summary = summarise(annotations, Path(cache_dir).expanduser())
    show(summary if as_json else yaml.safe_dump(summary, sort_keys=False, allow_unicode=True, width=200).rstrip())


@app.command()
def evaluate(run: Run, keys: Keys = None, as_json: Json = False) -> None:
    """Score a trained captioner. It takes split=test (or val), and saves the captions."""
    with working():
        scores = split_scores.evaluate(find_run(run), parse_arguments(keys or ()))
    show(scores if as_json else score_table(scores))


@app.command()
def caption(
    run: Run,
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help="Images or folders, or a .json or .txt list of images; and any KEY=VALUE."),
    ],
    every: Annotated[bool, typer.Option("--all", help="Print each caption of diverse beams or minimum risk.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="For a list: the results file.")] = None,
    as_json: Json = False,
) -> None:
    """Caption images. One that cannot be read is named, and the others are still printed.

    For a list of images, such as COCO's image_info_test2014.json, it writes the file that the test server asks for.
    """
    paths, overrides = paths_and_keys(arguments)
    if is_image_list(paths[0]) and not any(is_image_name(path.name) for path in paths):
        if every:
            raise UserError("A results file holds one caption for each image. Leave out --all.")
        with working():
            written = caption_list(find_run(run), paths, overrides, output)
        return show({"results": str(written.absolute())} if as_json else f"The captions are in {written}")
    if output:
        raise UserError("-o is for a list of images. For images and folders, redirect the output of --json.")
    with working():
        images = find_images(paths)
        captions = load_captioner(find_run(run), overrides).candidates_each(images, progress=len(images) >= 8)
        results = list(zip(images, captions, strict=True))
    readable = [(image, texts if every else texts[:1]) for image, texts in results if isinstance(texts, list)]
    rows = [{"image": str(image), "caption": text} for image, texts in readable for text in texts]
    show(rows if as_json else "\n".join(f"{row['image']}\t{row['caption']}" for row in rows))
    if failures := [str(error) for _, error in results if isinstance(error, UserError)]:
        raise UserError("\n".join(failures))


@app.command()
def export(
    run: Run,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.", show_default=False)],
    keys: Keys = None,
) -> None:
    """Write a model to pass on. The folder has safetensors and a model card, and transformers loads a tuned VLM."""
    with working():
        folder = export_run(find_run(run), output, parse_arguments(keys or ()))
    show(f"The model is in {folder}")


@app.command()
def explain(
    run: Run,
    image: Annotated[Path, typer.Argument(show_default=False)],
    keys: Keys = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default IMAGE-attention.png, here.")] = None,
) -> None:
    """Draw where a model looked. Each word gets a map at each level, and REN's weight."""
    with working():
        explanation = load_captioner(find_run(run), parse_arguments(keys or ())).explain(image)
        output = output or Path(f"{image.stem}-attention.png")
        kinds = explanation.weights_by_kind()
        lines = [explanation.caption]
        if kinds:
            lines.append(table([("kind of word", "REN's weight"), *kinds.items()]))
        if explanation.attention or not kinds:  # a model with neither is refused here
            draw_explanation(image, explanation, output)
            lines.append(f"The picture is in {output}")
    show("\n".join(lines))


@app.command()
def score(
    predictions: Annotated[Path, typer.Argument(help="A results file in COCO's layout.")],
    references: Annotated[Path, typer.Argument(help="An annotation file, or a data set's folder.")],
    metrics: Annotated[
        str, typer.Option(help="Any of bleu,rouge,cider,meteor,spice,chair,clipscore,refclipscore.")
    ] = "bleu,rouge,cider",
    against: Annotated[Path | None, typer.Option(help="A second results file, for a paired bootstrap.")] = None,
    per_image: Annotated[Path | None, typer.Option(help="Write each image's scores to this .csv or .json.")] = None,
    split: Annotated[str | None, typer.Option(help="By default, each split that has a prediction.")] = None,
    subset: Annotated[bool, typer.Option("--subset", help="Score only the images that have a prediction.")] = False,
    objects: Annotated[str | None, typer.Option(help="For chair: a list of objects' names, not COCO's.")] = None,
    instances: Annotated[str | None, typer.Option(help="For chair: COCO's instance annotations.")] = None,
    as_json: Json = False,
) -> None:
    """Score anyone's captions as pycocoevalcap does. Only METEOR and SPICE need Java."""
    with working():
        options = {"chair": {"words": objects, "instances": instances}}
        chosen = parse_metrics(f"{metrics},chair" if objects or instances else metrics, True, options)
        scores = score_files(predictions, references, chosen, against, split, subset)
        for note in scores.notes:
            notice(note)
        if per_image:
            write_per_image(scores, per_image)
    show(scores.to_json() if as_json else comparison_table(scores) if against else score_table(scores.corpus))


@app.command()
def agreement(keys: Keys = None, as_json: Json = False) -> None:
    """Compare rewards with people. Prints Kendall's tau with the grades in Flickr8k, which data=PATH names."""
    with working():
        taus = measure_agreement(parse_arguments(keys or ()))
    rows = [[name, *values.values()] for name, values in taus.items()]
    show(taus if as_json else table([["reward", *next(iter(taus.values()))], *rows]))


@app.command()
def dashboard(
    entity: Annotated[str, typer.Argument(envvar="WANDB_ENTITY", help="Your W&B user or team.")],
    project: Annotated[str, typer.Option(envvar="WANDB_PROJECT")] = "captionrl",
) -> None:
    """Add a view with every curve in its section to your W&B project. Run `wandb login` first."""
    with working():
        address = save_dashboard(entity, project)
    show(f"The dashboard is at {address}")


def main() -> None:
    keep_freed_memory()
    with supervised():
        app()
