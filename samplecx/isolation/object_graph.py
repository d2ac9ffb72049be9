"""Deep copies of objects and callables, including all the mutable state that is reachable from them.

`copy.deepcopy` shares functions and classes, and with them closures, module globals and class attributes, and it calls
a `__getstate__` that omits attributes. Here the reachable objects form a graph. A node is copied if it is mutable or
refers to a copied node. Everything else is shared: immutable values, stateless functions and classes, library code, and
handles, which are objects that cannot be copied (a connection, a pointer, a running generator).
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from samplecx.isolation import native_state, nodes
from samplecx.isolation.code_summary import is_extension_module, is_library_namespace, summarize_code
from samplecx.isolation.nodes import Link, Namespace, Node, Variable

_PROCESS_POOL_NAMES = {"Pool", "ProcessPoolExecutor"}


def create_isolated_copies(*objects: Any) -> tuple[Any, ...]:
    """Return copies of `objects` that can be called and mutated without changing the originals.

    State reachable from several `objects` remains shared among their copies. Random generators are copied with their
    current state, except the global ones of NumPy and `random`. For repeated copies, use `ObjectGraph.build_copier`.
    """
    return ObjectGraph(*objects).build_copier()()[: len(objects)]


class ObjectGraph:
    """The objects reachable from `roots`. `nodes` maps `id(object)` to its node, in a deterministic order.

    Objects for which `is_leaf` returns True are shared, and their references are not traversed.
    """

    def __init__(self, *roots: Any, is_leaf: Callable[[Any], bool] = lambda value: False) -> None:
        self.roots = roots
        self._is_leaf = is_leaf
        self.nodes: dict[int, Node] = {}
        self.handles: list[Any] = []
        self.functions: list[FunctionType] = []  # the user's functions
        self.unverified: list[Any] = []  # rebuilt handles' owners and views of unknown memory, whose copies may differ
        self._namespaces: dict[int, Namespace] = {}
        self._modules: list[Node] = []
        self._unexpanded: list[Node] = []
        for root in roots:
            self._add_node(root)
        while self._unexpanded:
            while self._unexpanded:
                node = self._unexpanded.pop()
                node.children = [
                    self._add_node(x) for x in node.referenced_objects if type(x) not in nodes.SCALAR_TYPES
                ]
            self._link_module_attributes()
        self._mark_assigned_nodes()
        self._share_pickled_code()
        self._link_native_state()

    def build_copier(
        self, parameters: Sequence[Node] = (), outputs: Iterable[Node] = ()
    ) -> Callable[..., tuple[Any, ...]]:
        """Return a function that makes a new copy of `roots`, followed by the copies of the nodes `outputs`.

        The function takes one argument for each node in `parameters`, which replaces that node's object in the copy.
        """
        copied = self._find_copied_nodes(parameters)
        initial_values: list[Any] = [None] * len(parameters)
        indices = {id(node.original): index for index, node in enumerate(parameters)}
        operations: list[tuple[int, Callable[..., Any], Sequence[int]]] = []
        created = set(parameters)

        def get_index(value: Any) -> int:
            if id(value) not in indices:
                indices[id(value)] = len(initial_values)
                initial_values.append(value)
            return indices[id(value)]

        def emit_operations(node: Node) -> Iterator[Any]:
            """Emit the operations that copy `node`, yielding its dependencies instead of recursing into them."""
            yield from node.arguments
            if node in created:  # through a cycle
                return
            assert node.create is not None
            created.add(node)
            operations.append((target := get_index(node.original), node.create, [*map(get_index, node.arguments)]))
            for setter, key, value in node.links:
                if not node.is_prefilled or self.nodes.get(id(value)) in copied:
                    yield value
                    operations.append((-1, setter, (target, get_index(key), get_index(value))))

        results = [*self.roots, *(node.original for node in outputs)]
        stack = [iter(results)]
        while stack:
            for value in stack[-1]:
                if (node := self.nodes.get(id(value))) in copied and node not in created:
                    stack.append(emit_operations(node))
                    break
            else:
                stack.pop()
        result_indices = [*map(get_index, results)]
        initial_values.append(None)  # receives the setters' return values

        def create_copy(*arguments: Any) -> tuple[Any, ...]:
            values = initial_values.copy()
            values[: len(arguments)] = arguments
            get_value = values.__getitem__
            for target, function, sources in operations:
                values[target] = function(*map(get_value, sources))
            return tuple(map(get_value, result_indices))

        return create_copy

    def _find_copied_nodes(self, parameters: Sequence[Node]) -> set[Node]:
        parents: dict[Node, list[Node]] = {}
        for node in self.nodes.values():
            for child in node.children:
                parents.setdefault(child, []).append(node)
        pending = [*parameters, *(node for node in self.nodes.values() if node.is_mutable)]
        copied = set(pending)
        while pending:
            for parent in parents.pop(pending.pop(), ()):
                copied.add(parent)
                pending.append(parent)
        # A copied function needs new globals, but that is no reason to copy the other functions of its module.
        return copied.union(self.nodes[id(x)] for x in self._namespaces.values() if id(x) in self.nodes)

    def _add_node(self, value: Any) -> Node:
        if (node := self.nodes.get(id(value))) is None:
            self.nodes[id(value)] = node = self._describe_value(value)
            self._unexpanded.append(node)
        return node

    def _describe_value(self, value: Any) -> Node:
        cls = type(value)
        if self._is_leaf(value):
            return Node(value)
        if cls is FunctionType:
            return self._describe_function(value)
        if cls is Namespace:
            return Node(value, partial(_create_module, value.entries))
        if cls is Variable:
            if value.name not in (entries := value.namespace.entries):
                return Node(value, id, (value.namespace,))
            return Node(value, setattr, (value.namespace, value.name, entries[value.name]))
        if issubclass(cls, ModuleType):
            return self._describe_module(value)
        if (node := nodes.describe_builtin(value) or nodes.describe_instance(value)) is None:
            self.handles.append(value)
        return node or Node(value)

    def _get_namespace(self, entries: dict[str, Any]) -> Namespace:
        return self._namespaces.setdefault(id(entries), Namespace(entries))

    def _link_variables(self, entries: dict[str, Any], names: Iterable[str]) -> list[Link]:
        """Return links without a setter, which only add dependencies on the globals `names` in `entries`."""
        namespace = self._get_namespace(entries)
        names = sorted(name for name in names if not name.startswith("__"))
        return [(lambda *_: None, None, namespace.variables.setdefault(x, Variable(namespace, x))) for x in names]

    def _describe_function(self, function: FunctionType) -> Node:
        """Return the node of `function`. A library function is shared, unless it is a closure such as a wrapper."""
        entries, cells = function.__globals__, function.__closure__ or ()
        attributes = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__} | vars(function)
        links: list[Link] = [(setattr, name, value) for name, value in attributes.items() if value is not None]
        namespace = None
        if not is_library_namespace(entries):
            self.functions.append(function)
            summary = summarize_code(function.__code__)
            namespace = self._get_namespace(entries)
            links += self._link_variables(entries, (summary.names & entries.keys()) | summary.assigned_globals)
            imported = (sys.modules.get(name) for name in sorted(summary.imports))
            self.handles += [module for module in imported if module and not is_library_namespace(vars(module))]
        elif not cells or "<locals>" not in function.__code__.co_qualname or nodes.is_library_member(function):
            return Node(function)
        return Node(function, partial(_create_function, function), (namespace, *cells), links, is_prefilled=True)

    def _describe_module(self, module: ModuleType) -> Node:
        if is_library_namespace(vars(module)):
            return Node(module)
        if is_extension_module(module):
            self.handles.append(module)
            return Node(module)
        self._modules.append(node := Node(module, lambda x: x, (self._get_namespace(vars(module)),), is_prefilled=True))
        return node

    def _link_module_attributes(self) -> None:
        """Link each module to the attributes that reachable code names, since any function may receive the module."""
        if not self._modules:
            return
        summaries = [summarize_code(function.__code__) for function in self.functions]
        names = set().union(*(summary.names for summary in summaries))
        assigned = set().union(*(summary.assigned_attributes for summary in summaries))
        for node in self._modules:
            entries = vars(node.original)
            if len(links := self._link_variables(entries, (names & entries.keys()) | assigned)) > len(node.links):
                node.links = links
                self._unexpanded.append(node)
            for _, _, variable in links:
                self._add_node(variable).is_mutable |= variable.name in assigned

    def _mark_assigned_nodes(self) -> None:
        """Mark as mutable the variables, cells, functions and classes that reachable code may assign to."""
        for function in self.functions:
            summary = summarize_code(function.__code__)
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            variables = self._get_namespace(function.__globals__).variables
            assigned: list[Any] = [cells[name] for name in summary.assigned_cells & cells.keys()]
            assigned += [variables[name] for name in summary.assigned_globals & variables.keys()]
            if summary.assigned_attributes:  # the receiver may be its own class, or a function or class that it names
                named = (x.original for child in self.nodes[id(function)].children for x in child.children)
                assigned += [function, *(x for x in named if isinstance(x, FunctionType | type))]
            for value in assigned:
                self.nodes[id(value)].is_mutable = self.nodes[id(value)].create is not None

    def _share_pickled_code(self) -> None:
        """Share importable functions and classes if a process pool is used, which cannot pickle their copies."""
        names = [type(handle).__name__ for handle in self.handles]
        names += [name for function in self.functions for name in summarize_code(function.__code__).names]
        if _PROCESS_POOL_NAMES.isdisjoint(names):
            return
        for node in self.nodes.values():
            if type(value := node.original) is FunctionType or issubclass(type(value), type):
                is_importable = getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
                if is_importable and not any(value is root for root in self.roots):
                    node.create = None
                    node.children = []
                    node.is_mutable = False

    def link_native_member(self, node: Node, owner: Node, create: Callable[[Any], Any]) -> None:
        """Make the copy of `node` the result of `create` on the copy of `owner`."""
        node.create, node.arguments = create, (owner.original,)
        node.links, node.children = [], [owner]
        node.is_mutable = False
        node.is_native_member = True
        self.handles = [handle for handle in self.handles if handle is not node.original]

    def _link_native_state(self) -> None:
        """Link each native member to its owner's copy, and each rebuilt handle to its owner's pickling hooks."""
        views = list(native_state.find_foreign_views(self.nodes))
        for member, owner, get_member in native_state.find_native_members(self.nodes, views):
            self.link_native_member(member, owner, get_member)
        self.unverified += [view.original for view in views if not view.is_native_member]
        for owner, rebuild_handles in native_state.find_handle_owners(self.nodes, self.handles):
            owner.links.append((rebuild_handles, None, None))
            self.unverified.append(owner.original)


def _create_module(entries: dict[str, Any]) -> ModuleType:
    module = ModuleType("")
    module.__dict__.update(entries)
    return module


def _create_function(source: FunctionType, module: ModuleType | None, *cells: CellType) -> FunctionType:
    entries = source.__globals__ if module is None else module.__dict__
    function = FunctionType(source.__code__, entries, None, source.__defaults__, cells, source.__kwdefaults__)
    function.__name__ = source.__name__
    function.__module__, function.__qualname__ = source.__module__, source.__qualname__
    if source.__dict__:
        function.__dict__.update(source.__dict__)
    return function
