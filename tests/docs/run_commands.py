"""Runs the manual's commands and Python, and follows its links.

usage: ./dev peers python3 tests/docs/run_commands.py [PAGE ...]

Each page runs from top to bottom, in a folder of its own with small stand-ins for a reader's
files. What cannot run here is listed with the reason, and its flags and scripts must still exist.
"""

import ast
import builtins
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

from pages import blocks, broken_links

ROOT = Path(__file__).resolve().parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
ENVIRONMENT = {
    "HF_HUB_CACHE": "hub",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_OFFLINE": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PYTHONPATH": str(ROOT / "python"),
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# The first pattern that a command matches says why it does not run.
NOT_RUN = {
    r"^\./dev ": "it is a job of ./dev",
    r"^(?!partita |mpirun |python -m partita )": "only partita and mpirun run here",
    r" --host| -H ": "it needs other hosts",
    r"--device cuda": "it needs a GPU",
}


class Skipped(Exception):
    pass


def write_chat_model(folder):
    import tokenizers
    import transformers

    chats = shutil.copy(ROOT / "examples/chat/chats.jsonl", folder)
    shutil.copytree(ROOT / "examples/chat", folder / "examples/chat")
    words = tokenizers.ByteLevelBPETokenizer()
    words.train(str(chats), 512, show_progress=False, special_tokens=["<end>"])
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(words.to_str()),
        eos_token="<end>",
        chat_template=turns + "{{ 'assistant:' if add_generation_prompt }}",
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(folder / "SmolLM2-135M-Instruct")
    # As if it had been downloaded before.
    cached, revision = folder / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct", "0" * 40
    shutil.copytree(folder / "SmolLM2-135M-Instruct", cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)


def write_stand_ins(folder):
    import torch
    import transformers

    import partita

    torch.manual_seed(0)
    x = torch.randn(1024, 16)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    partita.export(model, x[:1], folder / "model.onnx")
    for name in ("train", "test"):
        partita.write_tensors(folder / f"{name}.safetensors", {"input": x, "labels": x[:, 0] > 0})
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    config.save_pretrained(folder)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "distilgpt2")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts": 8}
    transformers.OlmoeConfig(**sizes).save_pretrained(folder / "OLMoE-1B-7B-0924")
    torch.randint(256, (20_000,)).numpy().astype("<u2").tofile(folder / "train.bin")
    shutil.copytree(ROOT / "configs", folder / "configs")
    shutil.copytree(ROOT / "examples/experts", folder / "examples/experts")
    write_chat_model(folder)


def shell(command):
    result = subprocess.run(
        ["timeout", "100", "bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}"
    return result.stdout


@cache
def flags_of(subcommand):
    return set(FLAG.findall(shell(f"partita {subcommand} --help")))


def require_flags(text, known):
    unknown = set(FLAG.findall(text)) - set(known)
    assert not unknown, f"no such flag: {sorted(unknown)}"


def check_without_running(command):
    if found := re.search(r'partita\)?"? ([a-z]+) (.*)', command):
        require_flags(found[2], flags_of(found[1]))
    if found := re.search(r"\./dev ([a-z-]+)", command):
        assert f"./dev {found[1]} " in (ROOT / "dev").read_text(), "./dev has no such command"
    if found := re.search(r"\b((?:benchmarks|examples|tests)/\S+\.(?:py|sh))(.*)", command):
        require_flags(found[2], FLAG.findall((ROOT / found[1]).read_text()))
    for package, target in re.findall(r" //([\w/]*)(?::(\w+))?", command):
        assert (ROOT / package).is_dir(), f"no folder {package}"
        assert not target or f'"{target}"' in (ROOT / package / "BUILD.bazel").read_text(), (
            "no such target"
        )


def run_command(command, block):
    # The program is built and on PATH already.
    plain = re.sub(r"^\./dev run (?=partita |mpirun )", "", command)
    reasons = [block.why_not_run, "#SBATCH" in block.code and "it needs Slurm"]
    reasons += [reason for pattern, reason in NOT_RUN.items() if re.search(pattern, plain)]
    if any(reasons):
        check_without_running(command)
        raise Skipped(next(filter(None, reasons)))
    shell(plain)


def run_python(block, names):
    import partita

    tree = ast.parse(block.code)
    nodes = list(ast.walk(tree))
    for name in re.findall(r"\bpartita\.(\w+)\(", block.code):
        getattr(partita, name)
    used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    known = {*names, *dir(builtins)}
    known |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    known |= {getattr(n, field, None) for n in nodes for field in ("name", "asname", "arg")}
    known |= {n.name.partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    if block.why_not_run or used - known:
        raise Skipped(block.why_not_run or f"the reader supplies {', '.join(sorted(used - known))}")
    exec(compile(tree, "<the page>", "exec"), names)


def follow_links(page):
    broken = list(broken_links(page))
    assert not broken, f"they lead nowhere: {broken}"


def find_every_flag():
    mentioned = set(FLAG.findall("".join(page.read_text() for page in MANUAL)))
    subcommands = re.findall(r"^  ([a-z]+)  ", shell("partita --help"), re.MULTILINE)
    missing = set().union(*map(flags_of, subcommands)) - mentioned - {"--help"}
    assert subcommands and not missing, f"no page has {sorted(missing)}"


def write_run_files(page):
    """A block of TOML is the file that its first line names in a comment."""
    for block in blocks(page):
        if block.language == "toml" and (name := re.match(r"# (\S+\.toml)\n", block.code)):
            Path(name[1]).write_text(block.code)


def checks_of(page):
    """Yields a title, a function and its arguments for each thing to check."""
    name, names = page.relative_to(ROOT), {}
    yield f"{name}: links", follow_links, page
    for block in blocks(page):
        if block.language == "python":
            yield f"{name}:{block.line}: Python", run_python, block, names
        if block.language == "sh":
            for line in re.sub(r"\\\n\s*", "", block.code).splitlines():
                if command := re.sub(r"(^|\s)#.*", "", line).strip():
                    yield f"{name}:{block.line}: {command}", run_command, command, block


def attempt(title, function, *arguments):
    try:
        function(*arguments)
        outcome, note = "passed", ""
    except Skipped as reason:
        outcome, note = "skipped", f" ({reason})"
    except Exception as error:
        outcome, note = "failed", "\n" + "".join(traceback.format_exception_only(error))
    print(f"{outcome:8}{title}{note}", flush=True)
    return outcome


def main():
    os.environ.update(ENVIRONMENT)
    sys.path.insert(0, str(ROOT / "python"))
    pages = [Path(name).resolve() for name in sys.argv[1:]] or MANUAL
    counts = Counter([attempt("the manual has every flag of --help", find_every_flag)])
    with tempfile.TemporaryDirectory() as stand_ins:
        write_stand_ins(Path(stand_ins))
        for page in pages:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                shutil.copytree(stand_ins, folder, dirs_exist_ok=True)
                write_run_files(page)
                counts.update(attempt(*check) for check in checks_of(page))
    print(f"{counts['skipped']} skipped")
    print(f"{counts['passed']} passed, {counts['failed']} failed")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
