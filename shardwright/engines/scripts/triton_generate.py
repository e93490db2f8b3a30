"""Triton's `generate` model: text in and text out, around the `tensorrt_llm` model.

Its settings are the parameters of its config.pbtxt, each in JSON.
"""

import json
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

DEFAULT_NEW_TOKENS = 64


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.inputs = [entry["name"] for entry in config["input"]]
        self.settings = {k: json.loads(v["string_value"]) for k, v in config["parameters"].items()}
        with open(self.settings["tokenizer"], encoding="utf-8-sig") as file:
            document = file.read()
        self.plain, self.templated = Tokenizer.from_str(document), Tokenizer.from_str(document)
        self.plain.encode_special_tokens = True
        for tokenizer in (self.plain, self.templated):
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self.threads: list[threading.Thread] = []

    def execute(self, requests: list[Any]) -> None:
        """Each request has a thread, so that the engines batch them in flight."""
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        for request in requests:
            tensors = {name: triton.get_input_tensor_by_name(request, name) for name in self.inputs}
            given = {k: v.as_numpy().item() for k, v in tensors.items() if v is not None}
            sender = request.get_response_sender()
            self.threads.append(threading.Thread(target=self._answer, args=(given, sender)))
            self.threads[-1].start()

    def finalize(self) -> None:
        for thread in self.threads:
            thread.join()

    def _answer(self, given: dict[str, Any], sender: Any) -> None:
        try:
            pieces = filter(None, self._pieces(given, sender))
            if given.get("stream"):
                for piece in pieces:
                    sender.send(_response(piece))
            last = _response("".join(pieces))
        except Exception as error:  # Whatever it is, the client must hear of it.
            last = triton.InferenceResponse(error=triton.TritonError(str(error)))
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _pieces(self, given: dict[str, Any], sender: Any) -> Iterator[str]:
        settings, is_templated = self.settings, bool(given.get("templated"))
        tokenizer = self.templated if is_templated else self.plain
        prompt = tokenizer.encode(given["text_input"].decode(), add_special_tokens=not is_templated)
        ids = prompt.ids or settings["empty_prompt"]
        request = triton.InferenceRequest(
            model_name="tensorrt_llm",
            requested_output_names=["output_ids", "sequence_length"],
            inputs=[triton.Tensor(*item) for item in self._engine_inputs(ids, given).items()],
        )
        responses, stream = request.exec(decoupled=True), DecodeStream(skip_special_tokens=True)
        # Some tokenizers keep a first space only after other text.
        for token in settings["decoder_start"] or ids:
            stream.step(tokenizer, token)
        for response in responses:
            if response.has_error():
                raise RuntimeError(response.error().message())
            if sender.is_cancelled():
                responses.cancel()
                return
            output = triton.get_output_tensor_by_name(response, "output_ids")
            for token in [] if output is None else output.as_numpy().ravel().tolist():
                if token < 0 or token in settings["eos"]:
                    continue
                try:
                    piece = stream.step(tokenizer, token)
                except Exception:  # Bytes that are no UTF-8 have spoilt the text before them.
                    stream = DecodeStream(skip_special_tokens=True)
                    piece = "\ufffd" + (stream.step(tokenizer, token) or "")
                yield piece or ""

    def _engine_inputs(self, ids: list[int], given: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        start, longest = settings["decoder_start"], settings["max_input_len"]
        if not 0 < len(ids) <= longest:
            raise ValueError(f"the prompt has {len(ids)} tokens; the engines take 1 to {longest}")
        room = settings["max_seq_len"] - len(start or ids)
        steps = given.get("max_tokens", min(DEFAULT_NEW_TOKENS, room))
        if not 0 < steps <= room:
            raise ValueError(f"max_tokens must be above 0, and this prompt leaves room for {room}")
        integers = {
            "input_ids": ids,
            "input_lengths": [len(ids)],
            "request_output_len": [steps],
            "end_id": settings["eos"][:1],
            "stop_words_list": _word_list(settings["eos"][1:]),
            "bad_words_list": _word_list(settings["banned"]),
            "decoder_input_ids": start,
            "runtime_top_k": [1],
        }
        # Even for one answer, since only then is a client that has left noticed.
        inputs: dict[str, Any] = {"streaming": np.array([[True]])}
        if temperature := given.get("temperature"):
            integers["runtime_top_k"] = [given.get("top_k", 0)]
            inputs["temperature"] = np.array([[temperature]], np.float32)
            inputs["runtime_top_p"] = np.array([[given.get("top_p", 1)]], np.float32)
            inputs["seed"] = np.array([[given.get("seed", secrets.randbits(63))]], np.uint64)
        return inputs | {name: np.array([row], np.int32) for name, row in integers.items() if row}


def _word_list(tokens: list[int]) -> list[list[int]]:
    """Words of one token each: a row of the tokens, and a row of where each word ends."""
    return [tokens, list(range(1, len(tokens) + 1))] if tokens else []


def _response(text: str) -> Any:
    output = triton.Tensor("text_output", np.array([text.encode()], object))
    return triton.InferenceResponse([output])
