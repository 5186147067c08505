"""What a quantized cache costs in KLD, beside llama.cpp's at the same context."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmark import header, row
from judges import checkpoint_folder, denforge, llama_kld, llama_store_logits

# The type, the tail and the sink.
OURS = ["k8v8,1024,128", "nvfp4,1024,128", "k8v8,0,128", "nvfp4,0,128"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a checkpoint folder")
    parser.add_argument("--text", type=Path, required=True, help="llama.cpp needs twice the context")
    parser.add_argument("--ctx", type=int, default=8192)
    parser.add_argument("--ours", nargs="*", default=OURS, metavar="TYPE,TAIL,SINK")
    parser.add_argument("--theirs", nargs="*", default=["q8_0", "q4_0"], metavar="TYPE")
    options = parser.parse_args()
    header("cache", "tail", "sink", "KLD past the tail", "KLD on the second half", "same top token")
    with tempfile.TemporaryDirectory() as folder:
        f32, logits = Path(folder, "f32.gguf"), Path(folder, "logits")
        denforge("convert", checkpoint_folder(options.model), "-o", f32, "--type", "f32")
        for kind, tail, sink in (setting.split(",") for setting in options.ours):
            flags = ["--kv", kind, "--kv-tail", tail, "--kv-sink", sink, "--max-kld", 100]
            report = denforge("gate", "context", f32, "--text", options.text, "--ctx", options.ctx, *flags)
            klds = (f"{part['kld']['mean']:.6f}" for part in (report, report["rows"][-1]))
            row(f"denforge {kind}", tail, sink, *klds, f"{report['same_top_token']:.1%}")
        window = ["-c", options.ctx, "--chunks", 1, "-t", os.cpu_count()]
        if options.theirs:
            llama_store_logits(f32, options.text, logits, *window, "-ctk", "f32", "-ctv", "f32")
        for kind in options.theirs:
            kld = llama_kld(f32, logits, *window, "-ctk", kind, "-ctv", kind, "-fa", "on")
            row(f"llama.cpp {kind}", "0", "0", "", f"{kld:.6f}", "")


if __name__ == "__main__":
    main()
