"""What Neuronpedia asks of an upload, by version 1.0.0 of its format, in the fields that we write."""

from pydantic import BaseModel


class Terms(BaseModel):
    pair_wise_contributors: list[tuple[str, str, float]]
    top_q_marginal_contributors: list[tuple[str, float]]
    top_k_marginal_contributors: list[tuple[str, float]]


class Node(BaseModel):
    node_id: str
    jsNodeId: str
    feature: int | None
    feature_type: str
    layer: str | int
    ctx_idx: int
    clerp: str
    influence: float | None = None
    activation: float | None = None
    qk_tracing_results: Terms = None  # such a field may be left out, but may not be null


class Link(BaseModel):
    source: str
    target: str
    weight: float


class Info(BaseModel):
    description: str = None
    generator: dict[str, str] = None


class Metadata(BaseModel):
    slug: str
    scan: str
    prompt: str
    prompt_tokens: list[str]
    node_threshold: float = None
    feature_details: dict[str, str] = None
    info: Info = None


class View(BaseModel):
    pinnedIds: list[str] = None
    supernodes: list = None
    linkType: str = None
    clickedId: str = None
    sg_pos: str = None


class NeuronpediaGraph(BaseModel):
    metadata: Metadata
    qParams: View
    nodes: list[Node]
    links: list[Link]
    qk_only_nodes: dict[str, Node] = None
