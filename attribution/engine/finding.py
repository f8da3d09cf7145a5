"""From a node's name to the component of one prompt that it stands for."""

from attribution.engine.activations import Activations
from attribution.engine.components import Components
from attribution.engine.request import check_feature
from graphs.names import Kind, NodeName

_SHOWN_PLACES = 10


def at_every_position(run: Activations, node: NodeName, layer: int) -> Components:
    """The node's feature, or its kind of component, in `layer`."""
    all_ = run.components(layer)
    return all_[(all_.kind == node.kind) & (all_.index == node.index) & (all_.born == node.layer)]


def find_component(run: Activations, node: NodeName, so: str) -> Components:
    """In the layer of its name. `so` tells the user what follows from a feature not being active."""
    check_feature(run.dictionaries, node)
    alike = at_every_position(run, node, node.layer)
    if len(found := alike.at(node.position)):
        return found
    raise inactive(alike, node, str(node), so, "choose a feature from the graph or from a term matrix")


def inactive(alike: Components, node: NodeName, name: str, so: str, remedy: str) -> ValueError:
    """`alike` is the node's feature, or its kind of component, at every position."""
    if node.kind != Kind.FEATURE:
        return ValueError(
            f"{name} does not exist: layer {node.layer} has no {node.kind.word} components there"
        )
    if not len(alike):
        return ValueError(f"{name} is not active anywhere in this prompt, so {so}: {remedy}")
    places = ", ".join(map(str, alike.position[:_SHOWN_PLACES].tolist()))
    return ValueError(f"{name} is not active, so {so}: {remedy}; it is active at {places}")
