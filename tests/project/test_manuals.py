"""The man pages, and the completions in real shells."""

import re
import shlex

import pytest

from support.paths import CLI, ROOT
from support.processes import check, run, tool

PROGRAMS = ["gpupool", "gpupoold", "gpupool-vault", "gpupool-dra"]

# Each line, and all that a tab after it offers.
CASES = {
    "gpupool de": {"demo", "devices"},
    "gpupool --timeout 1s tr": {"trim"},
    "gpupool run --on": {"--on-lost", "--on-overrun"},
    "gpupool demo --s": {"--simulate"},
    "gpupool stats --view c": {"clika", "cal"},
    "gpupool stats --view=e": {"extended"},
    "gpupool stats --device ": set(),
    "gpupool put some": {"some-file"},
    "gpupool completion ": {"bash", "zsh", "fish"},
    "gpupool run --reserve 1GiB -- gpupool-v": {"gpupool-vault"},
    "gpupoold --si": {"--simulate"},
    "gpupoold --backend ": {"auto", "cuda", "host"},
    "gpupoold --config some": {"some-file"},
    "gpupool-vault --k": {"--keep"},
    "gpupool-dra --log-format j": {"json"},
}

# Only its line editor completes, so a second zsh runs on a terminal and notes each match.
ZSH = r"""
zmodload zsh/zpty
zpty inner zsh -f -i
zpty -w inner "$1"
zpty -w inner 'compadd() { local -a m; [[ $* == *-[ADO]\ * ]] && { builtin compadd "$@"; return }
    builtin compadd -O m "$@"; print -l -- $m >>matches; builtin compadd "$@" }
note() { zle complete-word; print END >>matches; BUFFER= }; zle -N note; bindkey "^I" note
unsetopt auto_list auto_menu'
shift
for line; zpty -w inner "$line"$'\t'
zpty -w inner exit
zpty -r inner >/dev/null
cat matches
"""


def offers_of_bash(setup, **settings):
    # Escape and * put all the matches on the line, which a comment mark then keeps from running.
    keys = "".join(f"{line}\x1b*\x01#\n" for line in CASES)
    script = f"{setup}\n{keys}history -w lines\n"
    run("bash", "--norc", "-i", stdin_text=script, HISTFILE="", INPUTRC="/dev/null", **settings)
    lines = re.findall("^#(.*)", check("cat", "lines"), re.M)
    return [
        set(shlex.split(after[len(re.match(".*[ =]", before)[0]) :]))
        for before, after in zip(CASES, lines, strict=True)
    ]


def offers_of_zsh(setup, **settings):
    output = check("zsh", "-f", "-c", ZSH, "zsh", setup, *CASES, **settings)
    return [set(part.split()) for part in output.split("END\n")[:-1]]


def offers_of_fish(setup, **settings):
    script = "".join(f"complete -C '{line}'; echo END\n" for line in CASES)
    output = check("fish", "--no-config", "-c", f"{setup}\n{script}", **settings)
    parts = output.split("END\n")[:-1]
    return [set(re.findall(r"^(?:--\w+=)?(\S+)", part, re.M)) for part in parts]


COMPINIT = "autoload compinit; compinit -u -D"


@pytest.mark.parametrize(
    ("offers_of", "setup"),
    [
        (offers_of_bash, "source <(gpupool completion bash)"),
        (offers_of_bash, "for f in $SHARE/bash-completion/completions/*; do source $f; done"),
        (offers_of_zsh, f"{COMPINIT}; source <(gpupool completion zsh)"),
        (offers_of_zsh, f"fpath+=$SHARE/zsh/site-functions; {COMPINIT}"),
        (offers_of_fish, "gpupool completion fish | source"),
        (offers_of_fish, "set fish_complete_path $SHARE/fish/vendor_completions.d"),
    ],
    ids=[f"{shell}-{way}" for shell in ("bash", "zsh", "fish") for way in ("printed", "installed")],
)
def test_a_tab_completes(prefix, tmp_path, monkeypatch, offers_of, setup):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "some-file").touch()
    settings = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "SHARE": prefix / "share", "HOME": tmp_path}
    assert dict(zip(CASES, offers_of(setup, TERM="dumb", **settings), strict=True)) == CASES


def test_zsh_would_find_the_completions_under_usr(prefix):
    searched = check("zsh", "-fc", "print -l $fpath").split()
    folders = [path.parent.relative_to(prefix) for path in prefix.rglob("_gpupool")]
    assert any(f"/usr/{folder}" in searched for folder in folders)


def test_the_command_accepts_each_value_that_it_offers():
    offers = set(re.findall(r"(--[a-z-]+),\*\) words='(.*)'", check(CLI, "--generate=bash")))
    assert len(offers) > 4
    for flag, values in offers:
        for value in values.split():
            check(CLI, flag, value, "--version")


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_page_is_sound_and_has_every_command_and_flag(prefix, program):
    page = prefix / f"share/man/man1/{program}.1"
    complaints = run(tool("mandoc"), "-Tlint", "-Wwarning", page).stdout.splitlines()
    assert [line for line in complaints if "missing date" not in line] == []
    text = re.sub(".\b", "", check("mandoc", "-Tascii", page))
    general, *parts = re.split(r"^   gpupool (?=\w)", text, flags=re.M)
    sections = {"": ""} | {part.split()[0]: part for part in parts}
    interface = (ROOT / "tests/project/interface.txt").read_text()
    flags = re.findall(rf"^flag {program} (?:(\w+) )?(--\S+)", interface, re.M)
    assert flags and [pair for pair in flags if pair[1] not in general + sections[pair[0]]] == []


def test_an_unknown_shell_or_format_is_wrong_usage(prefix):
    commands = [[prefix / "bin" / program, "--generate=tcsh"] for program in PROGRAMS]
    for command in [*commands, [CLI, "completion", "tcsh"], [CLI, "completion", "man"]]:
        result = run(*command)
        assert (result.returncode, result.stdout) == (2, "") and "zsh or fish" in result.stderr
