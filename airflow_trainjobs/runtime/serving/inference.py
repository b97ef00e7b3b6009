"""Asking a server that speaks the Open Inference Protocol.

Run with the path of a JSON file that has `url`, `model_name` and `instances`, it prints the predictions as an output.
"""

from __future__ import annotations

import json
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

from . import batches, protocol
from .errors import PredictionError


class ModelError(Exception):
    """`lasting` means that asking again will not help."""

    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


def predict(infer: Callable[[dict[str, Any]], Any], inputs: list[dict[str, Any]], instances: list[Any]) -> list[Any]:
    """`inputs` are the model's, and `infer` sends it one request."""
    if inputs == protocol.JSON_TENSORS["input"]:
        tensor = protocol.texts_tensor(protocol.INSTANCES, [json.dumps(instance) for instance in instances])
        return [json.loads(text) for text in infer({"inputs": [tensor]})["outputs"][0]["data"]]
    try:
        predictions = []
        for batch in batches.of_instances(instances, inputs):
            predictions += batches.predictions_in(infer({"inputs": batch.tensors})["outputs"], batch.size)
        return predictions
    except PredictionError as error:
        raise ModelError(str(error), lasting=True) from None


class ModelClient:
    def infer(self, version: str, request: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def inputs(self, version: str) -> list[dict[str, Any]]:
        raise NotImplementedError

    def predict(self, version: str, instances: list[Any]) -> list[Any]:
        return predict(lambda request: self.infer(version, request), self.inputs(version), instances)

    def introduce(self, version: str) -> dict[str, Any] | None:
        """What the page should show: `kind`, `columns`, `width` and `samples`. None for a model that takes tensors."""
        if self.inputs(version) != protocol.JSON_TENSORS["input"]:
            return None
        inputs = [protocol.texts_tensor(protocol.INSTANCES, ["null"])]
        reply = self.infer(version, {"inputs": inputs, "parameters": {protocol.INTRODUCE: True}})
        return json.loads(reply["outputs"][0]["data"][0])


class InferenceClient(ModelClient):
    def __init__(self, url: str, model_name: str, version: int | None, timeout: float = 60) -> None:
        self.url, self.version, self.timeout = f"{url}/v2/models/{model_name}", version, timeout
        # The server is a neighbour, which a proxy meant for the internet cannot reach.
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def describe(self) -> tuple[str, dict[str, Any] | None]:
        """The version in use, and its card."""
        try:
            version = self.version or max(map(int, self._ask("")["versions"]))
            card = self._ask(f"/versions/{version}/config").get("parameters", {}).get(f"card.{version}")
            return str(version), json.loads(card["string_value"]) if card else None
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise ModelError(f"{self.url} answers, but not as Triton does. Check server_url.", lasting=True) from None

    def infer(self, version: str, request: dict[str, Any]) -> dict[str, Any]:
        return self._ask(f"/versions/{version}/infer", json.dumps(request).encode())

    def predict_serving(self, instances: list[Any]) -> list[Any]:
        """With whichever version serves as each request arrives, so that a switch fails none."""
        return predict(lambda request: self._ask("/infer", json.dumps(request).encode()), self.inputs(""), instances)

    def inputs(self, version: str) -> list[dict[str, Any]]:
        metadata = self._ask(f"/versions/{version}" if version else "")
        return [
            {"name": item["name"], "type": item["datatype"].replace("BYTES", "STRING"), "dims": item["shape"]}
            for item in metadata["inputs"]
        ]

    def _ask(self, path: str, body: bytes | None = None) -> Any:
        try:
            with self.opener.open(self.url + path, body, timeout=self.timeout if body else 15) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            text = error_in(error.read(4000).decode(errors="replace"))
            message = text if body and error.code == 400 else f"{self.url}{path} answered {error.code}: {text}"
            raise ModelError(message, lasting=error.code < 500) from None
        except (OSError, ValueError, HTTPException) as error:
            raise ModelError(f"{self.url} gives no usable answer: {error}") from None


def error_in(text: str) -> str:
    """The words in a server's refusal."""
    try:
        return str(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        return text[:500]


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """`predictions`, or `error` and whether it is `lasting`."""
    client = InferenceClient(question["url"], question["model_name"], None, timeout=600)
    try:
        return {"predictions": client.predict_serving(question["instances"])}
    except ModelError as error:
        return {"error": str(error), "lasting": error.lasting}


if __name__ == "__main__":
    # As text, which passes whole where an output's own values would be cleaned.
    text = json.dumps(answer(json.loads(Path(sys.argv[1]).read_bytes())))
    print(json.dumps({"trainjob": 1, "outputs": {"reply": text}}))
