"""Parses XML label files safely."""

import re
from xml.etree.ElementTree import Element, ParseError, fromstring

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.errors import UserError

ENCODING_DECLARATION_PATTERN = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def parse_xml(file: File, max_bytes: int = limits.MAX_LABEL_BYTES) -> Element | None:
    """Parses an XML file.

    Args:
      file: The file, in UTF-8, UTF-16 or the encoding that it declares.
      max_bytes: The limit on its size.

    Returns:
      The root element, with tags in lowercase and without namespaces, or None if the file is blank.

    Raises:
      UserError: If the file is malformed, exceeds a limit, or has a DTD, which could define entities.
    """
    data = file.read(max_bytes)
    declaration = ENCODING_DECLARATION_PATTERN.match(data)
    encoding = declaration[1].decode() if declaration and not declaration[1].lower().startswith(b"utf") else None
    text = file.decode_text(data, encoding).lstrip()
    if not text:
        return None
    if "<!DOCTYPE" in text:
        raise UserError(f"{file} has a DOCTYPE, which is not allowed in a label file. Remove it.")
    try:
        root = fromstring(text)
    except (ParseError, ValueError) as error:
        raise UserError(f"{file} is not well-formed XML: {error}.") from error
    elements = [root]
    depth = 0
    while elements:
        depth += 1
        limits.validate_limit(limits.MAX_NESTING_DEPTH, depth, f"{file}: the depth of elements")
        for element in elements:
            element.tag = element.tag.rpartition("}")[2].lower()
        elements = [child for element in elements for child in element]
    return root


def get_text(element: Element, path: str) -> str:
    """Returns the stripped text of the first element at the XPath `path`, or "" if there is none."""
    return element.findtext(path, "").strip()
