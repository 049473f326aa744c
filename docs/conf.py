"""Sphinx's settings."""

import inspect
from typing import Any

project = html_title = "keras_eum"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"  # docstrings put code in single backticks

autodoc_default_options = {"members": True, "inherited-members": "object"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
add_module_names = False
napoleon_use_ivar = True
strip_signature_backslash = True  # or `classes_` would lose its underscore
napoleon_custom_sections = [("Returns", "params_style")]


def _is_foreign(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Members of our private base classes are listed, and not those of Keras or scikit-learn."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    is_routing = name.endswith("_request")  # which scikit-learn adds to our class
    return skip or is_routing or not module.startswith("keras_eum")


def _signature(app: Any, what: str, name: str, member: Any, *_: Any) -> tuple[str, None] | None:
    """Sphinx would show that of Keras's `__new__`."""
    if what != "class":
        return None
    own = list(inspect.signature(member.__init__).parameters.values())[1:]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in own])), None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _is_foreign)
    app.connect("autodoc-process-signature", _signature)
