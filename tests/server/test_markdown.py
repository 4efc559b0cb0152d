from pyllmtp.server.markdown import rendered_blocks


def test_markdown_makes_no_script_and_loads_nothing():
    text = "[a](javascript:alert(1)) ![b](http://b.test/c)\r\n\r\n<iframe>"
    first, second = rendered_blocks(text)
    assert "<img" not in first["html"] and first["html"].count("href=") == 1
    assert second == {"line": 2, "html": "<p>&lt;iframe&gt;</p>\n"}
