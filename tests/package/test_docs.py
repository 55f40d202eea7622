"""The docs' code is taken from programs that these tests run, and their commands, messages and links are real."""

import functools
import json
import re

import pytest
from programs import LANEWAY, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = ("*.c", "*.cc", "*.py", "CMakeLists.txt")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def squeezed(text):
    return " ".join(text.split())


@functools.cache
def help_of(program, command):
    if program == "laneway" or command in ("bench", "plan", "demo"):
        return run(*LANEWAY, command, "--help")
    own = run(ROOT / "dev", "help")
    return own + run(ROOT / "dev", command, "--emulate", "--help") if command.endswith("-server") else own


def test_code_comes_from_the_examples():
    examples = [squeezed(path.read_text()) for pattern in SOURCES for path in (ROOT / "examples").rglob(pattern)]
    code = [block for page in PAGES for block in blocks(page, "c", "cpp", "python", "cmake")]
    assert code
    assert [block for block in code if not any(squeezed(block) in example for example in examples)] == []


def test_commands_have_their_options():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [call for line in lines for call in re.findall(r"(\./dev|\blaneway) ([\w-]+)(.*?)(?= -- | #|$)", line)]
    assert commands
    for program, command, options in commands:
        known = re.findall(r"[\w-]+", help_of(program, command))
        assert [word for word in (command, *re.findall(r" (--[\w-]+)", options)) if word not in known] == []


def test_each_message_to_troubleshoot_exists():
    folders = ("engine", "runtime", "python")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".cc", ".h", ".py")]
    source = re.sub(r'"\s+"', "", "".join(path.read_text() for path in files))
    messages = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in source] == []


def test_the_plan_predicts_the_recorded_scale_model():
    lines = [(ROOT / f"docs/results/{name}.jsonl").read_text() for name in ("latency", "modes")]
    results = [json.loads(line) for line in "".join(lines).splitlines()]
    plain = [result for result in results if not result["window"] and not result["weighted"]]
    assert len(plain) > 10
    for result in plain:
        link = result["scale_model"]
        options = {key: result[key] for key in ("hidden", "experts", "topk", "layout")} | {
            "sms": result["dispatch_sms"],
            "nvlink": link["nvlink_gb_per_s"],
            "latency": link["added_latency_us"],
        }
        words = [f"--{key}={value}" for key, value in options.items()] + ["--fp8"] * result["fp8"]
        plan = json.loads(run(*LANEWAY, "plan", "--json", *words))
        for step in ("dispatch", "combine"):
            assert plan[step]["predicted_us"] == pytest.approx(result[step]["median_us"], rel=0.15), words


def test_links_lead_somewhere():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())]
    assert links
    for page, file, heading in links:
        target = page.parent / file if file else page
        assert target.exists(), f"{page.name} names {file}"
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], page.name
