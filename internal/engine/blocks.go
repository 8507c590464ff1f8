package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/eval"
	"github.com/terrace-iac/terrace/internal/provider"
	"github.com/terrace-iac/terrace/internal/schema"
)

// blocks is the static graph: one node for each block at each place where its module is called.
type blocks struct {
	root       *module
	modules    []*module
	byPath     map[addr.Module]*module
	nodes      []*node
	components []*component // each after all that it waits for
	schemas    map[addr.Provider]schema.Provider
}

// module is a config.Tree with its nodes.
type module struct {
	*config.Tree
	id       int
	parent   *module
	children map[string]*module
	repeated bool // it may have other than one instance
	// apart is set under a calculated depends_on, where each instance goes at its own pace.
	apart bool

	nodes     []*node
	named     map[name]*node
	resources map[addr.Resource]*node
	imports   []*node

	call  *node // in the parent: decides the keys
	gate  *node // everything in an instance waits for it: the call's depends_on
	whole *node // waits for everything in an instance

	providers map[providerName]*node
	passed    map[providerName]passedProvider
	functions map[string]providerFunction
}

type name struct {
	kind nodeKind
	name string
}

type nodeKind uint8

const (
	variableNode nodeKind = iota
	localNode
	outputNode
	checkNode
	callNode
	resourceNode
	providerNode
	importNode
	gateNode
	wholeNode
)

type node struct {
	*code
	kind     nodeKind
	name     string
	id, slot int // among all nodes, and among its module's
	module   *module
	at       hcl.Range

	edges     []edge
	tracked   map[*eval.Ref]bool // the references whose order comes from what is read
	component *component
	broken    bool // it has errors, so validation takes it as unknown and goes on to the rest

	child    *module        // of a call
	argument *code          // of a variable that its call sets
	resource *resourceFacts // of a resource
	provider *providerFacts // of a provider
	imported *config.Import // of an import
	pinned   bool           // its value comes from an impure function, by way of named values only
}

type resourceFacts struct {
	*config.Resource
	block   addr.Block
	address string // of the block
	rank    int    // of that address among all
	schema  *schema.Resource
	binding binding
	meta    *eval.Body
	// feedsProvider is set on an ephemeral resource that a provider block reads, and so cannot wait for timestamp() either.
	feedsProvider bool
	imports       []*node
}

func (n *node) String() string {
	return n.addressIn(addr.ModuleInstance(n.module.Path))
}

// addressIn is the node's address in one instance of its module.
func (n *node) addressIn(in addr.ModuleInstance) string {
	if n.kind == gateNode || n.kind == wholeNode {
		return string(in)
	}
	local := [...]string{"var.", "local.", "output.", "check.", "module.", "", "provider.", "import."}[n.kind] + n.name
	if in == "" {
		return local
	}
	return string(in) + "." + local
}

// builder makes the graph.
type builder struct {
	*blocks
	codes map[*hcl.Range]*code // by the address of a range in the shared config.Module
	diags hcl.Diagnostics
}

func buildBlocks(ctx context.Context, tree *config.Tree, source provider.Source) (*blocks, hcl.Diagnostics) {
	b := &builder{blocks: &blocks{byPath: map[addr.Module]*module{}}, codes: map[*hcl.Range]*code{}}
	if b.loadSchemas(ctx, tree, source); b.diags.HasErrors() {
		return nil, b.diags
	}
	b.root = b.addModule(tree, nil)
	for _, n := range b.nodes {
		earlier := len(b.diags)
		b.link(n)
		n.broken = b.diags[earlier:].HasErrors() || n.diags.HasErrors() || n.argument != nil && n.argument.diags.HasErrors()
	}
	b.condense()
	return b.blocks, b.diags
}

func (b *builder) loadSchemas(ctx context.Context, tree *config.Tree, source provider.Source) {
	b.schemas = map[addr.Provider]schema.Provider{}
	var mu sync.Mutex
	var all sync.WaitGroup
	for _, p := range append(slices.Collect(maps.Keys(tree.Requirements())), addr.Builtin) {
		all.Go(func() {
			s, err := source.Schema(ctx, p)
			mu.Lock()
			defer mu.Unlock()
			b.schemas[p] = s
			b.diags = append(b.diags, diag.FromError("Failed to load the schema of provider "+p.ForDisplay(), err)...)
		})
	}
	all.Wait()
}

// code compiles a block the first time that it is met.
func (b *builder) code(key *hcl.Range, compile func(*code)) *code {
	c := b.codes[key]
	if c == nil {
		c = &code{}
		compile(c)
		b.codes[key], b.diags = c, append(b.diags, c.diags...)
	}
	return c
}

func (b *builder) add(m *module, kind nodeKind, label string, at *hcl.Range, compile func(*code)) *node {
	n := &node{code: b.code(at, compile), kind: kind, name: label, id: len(b.nodes), slot: len(m.nodes), module: m, at: *at}
	b.nodes, m.nodes = append(b.nodes, n), append(m.nodes, n)
	if kind <= callNode {
		m.named[name{kind, label}] = n
	}
	return n
}

func sorted[V any](m map[string]V) []V {
	values := make([]V, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}

func (b *builder) addModule(tree *config.Tree, call *node) *module {
	m := &module{Tree: tree, id: len(b.modules), call: call, named: map[name]*node{}, resources: map[addr.Resource]*node{}, children: map[string]*module{}}
	b.modules, b.byPath[tree.Path] = append(b.modules, m), m
	if call != nil {
		b.addCallSite(m)
	}
	b.addValues(m)
	b.addProviders(m)
	for _, key := range slices.SortedFunc(maps.Keys(tree.Module.Resources), addr.Resource.Compare) {
		b.addResource(m, tree.Module.Resources[key])
	}
	for _, block := range tree.Module.Imports {
		n := b.add(m, importNode, block.To.String(), &block.Range, func(c *code) { c.compileImport(block) })
		n.imported, m.imports = block, append(m.imports, n)
	}
	for _, block := range sorted(tree.Module.Calls) {
		n := b.add(m, callNode, block.Name, &block.Range, func(c *code) { c.compileRepeat(block.Repeat) })
		n.child = b.addModule(tree.Children[block.Name], n)
		m.children[block.Name] = n.child
	}
	return m
}

// addCallSite adds the nodes that stand for the call inside the module that it loads.
func (b *builder) addCallSite(m *module) {
	m.parent = m.call.module
	m.repeated = m.parent.repeated || m.call.repeat.mode != single
	m.apart = m.parent.apart || slices.ContainsFunc(m.Call.DependsOn, func(d config.DependsOn) bool { return d.Traversal == nil })
	at := place{repeat: m.call.repeat.mode}
	gate, whole := m.Call.Range, m.Call.Range
	m.gate = b.add(m, gateNode, "", &gate, func(c *code) {
		c.compileDependsOn(m.Call.DependsOn, at)
		m.passed = map[providerName]passedProvider{}
		for inner, outer := range m.Call.Providers {
			m.passed[m.providerName(inner)] = passedProvider{m.parent.providerName(outer.ProviderName), c.compile(outer.Key, at, referenceEdge)}
		}
	})
	m.whole = b.add(m, wholeNode, "", &whole, func(*code) {})
}

func (b *builder) addValues(m *module) {
	for _, v := range sorted(m.Module.Variables) {
		n := b.add(m, variableNode, v.Name, &v.Range, func(c *code) { c.before = c.compileConditions(v.Validations, place{}) })
		if m.parent != nil && m.Call.Arguments[v.Name] != nil {
			given := m.Call.Arguments[v.Name]
			n.argument = b.code(&given.Range, func(c *code) {
				c.value = c.compile(given.Expr, place{repeat: m.call.repeat.mode}, referenceEdge)
			})
		}
	}
	for _, l := range sorted(m.Module.Locals) {
		b.add(m, localNode, l.Name, &l.Range, func(c *code) { c.value = c.compile(l.Expr, place{}, referenceEdge) })
	}
	for _, o := range sorted(m.Module.Outputs) {
		b.add(m, outputNode, o.Name, &o.Range, func(c *code) {
			c.value = c.compile(o.Expr, place{}, referenceEdge)
			c.before = c.compileConditions(o.Preconditions, place{})
			c.compileDependsOn(o.DependsOn, place{})
		})
	}
	for _, check := range sorted(m.Module.Checks) {
		b.add(m, checkNode, check.Name, &check.Range, func(c *code) { c.before = c.compileConditions(check.Asserts, place{}) })
	}
}

func (b *builder) addResource(m *module, r *config.Resource) {
	source := m.Module.ProviderFor(r.Provider.Name)
	facts := &resourceFacts{Resource: r, block: addr.Block{Module: m.Path, Resource: r.Addr}}
	facts.address = facts.block.String()
	facts.schema = b.schemas[source].Resource(r.Addr.Mode, r.Addr.Type)
	n := b.add(m, resourceNode, r.Addr.String(), &r.Range, func(c *code) {
		if facts.schema != nil {
			c.compileResource(r, facts.schema.Block)
			return
		}
		what := [...]string{"resource type", "data source", "ephemeral resource type"}[r.Addr.Mode]
		c.diags = diag.Error(r.TypeRange, "Invalid "+what, fmt.Sprintf("The provider %s does not support %s %q.%s",
			source.ForDisplay(), what, r.Addr.Type, diag.Suggest(r.Addr.Type, b.schemas[source].ResourceTypes(r.Addr.Mode))))
	})
	n.resource, m.resources[r.Addr] = facts, n
	if body, shape := m.Module.ProviderMeta[r.Provider.Name], b.schemas[source].Meta(); body != nil && shape != nil {
		var diags hcl.Diagnostics
		facts.meta, diags = eval.CompileBody(body, shape, body.MissingItemRange())
		b.diags = append(b.diags, diags...)
	}
}

// resourceNode finds a resource's node, or nil if the configuration has no such block.
func (b *blocks) resourceNode(block addr.Block) *node {
	if m := b.byPath[block.Module]; m != nil {
		return m.resources[block.Resource]
	}
	return nil
}
