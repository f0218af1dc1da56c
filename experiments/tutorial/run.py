"""Run the tutorial's own commands, then compare its files on text of another kind too."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"

PARTS = ["make", "bench", "text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help="instruction-data.json")
    parser.add_argument("text", type=Path, help="C4's test.jsonl.gz")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/tutorial"))
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(args.conversations, args.output_dir / "instruction-data.json")
    page = PAGE.read_text()
    for name, config in re.findall(r"this as `(\w+\.yaml)`.*?```yaml\n(.*?)```", page, re.DOTALL):
        (args.output_dir / name).write_text(config)
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", " ")
    _, *making, bench = map(shlex.split, script.splitlines())
    on_text = ["prunelab", "bench", "HuggingFaceTB/SmolLM2-135M-Instruct", *(a for a in bench if a.endswith(".gguf"))]
    on_text += ["--data=TextData", "--data.train=null", "--no_controls"]
    on_text += [f"--data.test={args.text.absolute()}", "--evaluate.max_samples=8", "--rounds=2", "--output=text.csv"]
    commands = {"make": making, "bench": [bench], "text": [on_text]}
    for program, *flags in (each for part in args.parts for each in commands[part]):
        command = [sys.executable, "-m", program] if program == "prunelab" else [program]
        subprocess.run([*command, *flags], cwd=args.output_dir, check=True, stdin=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
