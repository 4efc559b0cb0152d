"""Get an answer that fits a pydantic model.

python examples/extract.py [MODEL]
"""

import sys

from pydantic import BaseModel, Field

from pyllmtp import Engine


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=130)


question = "Give the name and the age as JSON: Ada is 36 years old."
with Engine(sys.argv[1] if len(sys.argv) > 1 else "demo", n_ctx=2048) as engine:
    messages = [{"role": "user", "content": question}]
    out = engine.chat(messages, json_schema=Person, temperature=0)

print(out.parsed)
