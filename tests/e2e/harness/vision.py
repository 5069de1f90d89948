"""A small Qwen2-VL with random weights, and images for it."""

import base64
import io
import random

from tests.e2e.harness.architectures import COMMON, HEADS
from tests.e2e.harness.models import TOKENIZER, Model

START, IMAGE, END, VIDEO = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
PLACEHOLDER = START + IMAGE + END


def build(path):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([START, IMAGE, END, VIDEO], special_tokens=True)
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    ).save_pretrained(path)
    rope = {"rope_type": "default", "rope_theta": 10000, "mrope_section": [8, 8, 8]}
    text = COMMON | HEADS | {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "head_dim": 48}
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    ids = tokenizer.convert_tokens_to_ids([START, IMAGE, END, VIDEO])
    # SGLang reads `in_chans`, which Transformers does not write.
    tower = {"depth": 1, "embed_dim": 64, "num_heads": 4, "hidden_size": 192, "in_chans": 3}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=tower,
        **dict(zip(names, ids, strict=True)),
    )
    torch.manual_seed(0)
    network = transformers.Qwen2VLForConditionalGeneration(config).eval()
    network.save_pretrained(path)
    return Model(path, network, ["--dtype", "float32", "--mm-attention-backend", "sdpa"])


def noise_image(seed):
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (112, 84), random.Random(seed).randbytes(112 * 84 * 3)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
