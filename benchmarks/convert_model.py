"""Converts a model of full size from its config, and gives the time and memory that it took.

usage: ./dev peers python3 benchmarks/convert_model.py MODEL
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# transformers' defaults for the last two are the published sizes.
CONFIGS = {
    "llama3-70b": {
        **{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672},
        **{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
        **{"vocab_size": 128256, "max_position_embeddings": 8192},
    },
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "deepseek-v3": {"model_type": "deepseek_v3"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    config = CONFIGS[parser.parse_args().model]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "partita", "convert", folder]
        subprocess.run(command, env=environment, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, gigabytes = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9
    print(f"{seconds:.0f} s of CPU time, and at most {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
