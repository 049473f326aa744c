"""A client of TF Serving's REST API, for an export with state="external"."""

import json
from urllib.request import Request, urlopen


class Client:
    """`url` ends in `/v1/models/NAME:predict`. Inputs are lists, with an entry for each row."""

    def __init__(self, url):
        self.url = url
        (self.state,) = self.post("get_state", instances=[0])["predictions"]

    def decide(self, **features):
        """Keep the answer: `feedback` needs it."""
        return self.advance("decide", features)

    def feedback(self, labels, answer):
        return self.advance("feedback", {"labels": labels, **answer})["utility"]

    def report(self):
        return self.post("report", inputs={"state": self.state})["outputs"]

    def advance(self, signature, inputs):
        outputs = self.post(signature, inputs={**inputs, "state": self.state})["outputs"]
        self.state = outputs.pop("state")
        return outputs

    def post(self, signature, **body):
        data = json.dumps({"signature_name": signature, **body}).encode()
        with urlopen(Request(self.url, data, {"Content-Type": "application/json"})) as response:
            return json.load(response)
