"""`python rebuild_tokenizer.py MODEL TARGET` saves the tokenizer that transformers
builds for a model, in files that need only the `tokenizers` library."""

import json
import sys
from pathlib import Path


def main(model: str, target: Path) -> None:
    # transformers then takes torch for absent, and starts in half the time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"), pretty=False)
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    settings = {**tokenizer.special_tokens_map, "chat_template": template}
    (target / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
