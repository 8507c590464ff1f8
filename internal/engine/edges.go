package engine

import (
	"fmt"
	"slices"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/eval"
)

// edge says that a node waits for another, and why.
type edge struct {
	to   *node
	kind edgeKind
	ref  *eval.Ref // nil unless a reference made it
	at   *hcl.Range
}

type edgeKind uint8

const (
	referenceEdge edgeKind = iota
	dependsOnEdge
	// calculatedEdge comes from a calculated depends_on, so the wait is only for the instances read.
	calculatedEdge
	providerEdge
	importEdge
	// moduleEdge joins a module's nodes to its call.
	moduleEdge
)

// link gives a node its edges, and checks its references on the way.
func (b *builder) link(n *node) {
	m := n.module
	switch n.kind {
	case gateNode:
		n.wait(m.call, moduleEdge, &n.at)
		b.linkUses(n, n.code, m.parent)
		return
	case wholeNode:
		b.linkWhole(n)
	case variableNode:
		if n.argument != nil {
			b.linkUses(n, n.argument, m.parent)
		}
	case resourceNode:
		b.linkProvider(n)
	case importNode:
		if target := b.resourceNode(n.imported.To); target != nil {
			target.wait(n, importEdge, &n.at)
			target.resource.imports = append(target.resource.imports, n)
		}
	case checkNode:
		if data := m.Module.Checks[n.name].Data; data != nil {
			n.wait(m.resources[data.Addr], referenceEdge, &data.Range)
		}
	default:
	}
	if m.gate != nil {
		n.wait(m.gate, moduleEdge, &m.gate.at)
	}
	b.linkUses(n, n.code, m)
}

func (n *node) wait(to *node, kind edgeKind, at *hcl.Range) {
	n.edges = append(n.edges, edge{to: to, kind: kind, at: at})
}

func (b *builder) linkWhole(whole *node) {
	for _, n := range whole.module.nodes {
		switch {
		case n.kind == callNode:
			whole.wait(n.child.whole, moduleEdge, &n.at)
		case n.kind <= outputNode, n.kind == resourceNode && n.resource.Check == nil:
			whole.wait(n, moduleEdge, &n.at)
		}
	}
}

// linkUses resolves the references of some code of n in the module that it was written in.
func (b *builder) linkUses(n *node, c *code, in *module) {
	for _, u := range c.uses {
		to, diags := in.resolve(u.ref, n)
		b.diags = append(b.diags, diags...)
		if to == nil || to == n && n.kind == variableNode {
			continue
		}
		kind := u.kind
		if kind == calculatedEdge && u.ref.Kind != eval.Resource && u.ref.Kind != eval.Call {
			kind = referenceEdge
		}
		n.edges = append(n.edges, edge{to, kind, u.ref, &u.ref.Range})
	}
	for _, call := range c.providerCalls {
		b.diags = append(b.diags, b.declareFunction(in, call)...)
	}
}

// resolve finds the node that a reference waits for; nil for count, each, self, path and terraform.
// from is the node that holds the reference, if any.
func (m *module) resolve(ref *eval.Ref, from *node) (*node, hcl.Diagnostics) {
	switch ref.Kind {
	case eval.Variable:
		return m.declared(variableNode, "input variable", ref)
	case eval.Local:
		return m.declared(localNode, "local value", ref)
	case eval.Call:
		call, diags := m.declared(callNode, "module", ref)
		if call == nil {
			return nil, diags
		}
		return call.child.resolveOutput(ref)
	case eval.Resource:
		return m.resolveResource(ref, from)
	case eval.Self:
		if from != nil && from.resource != nil && from.resource.schema != nil {
			return nil, from.resource.schema.CheckTraversal(ref.Rest)
		}
	default:
	}
	return nil, nil
}

func (m *module) String() string {
	if m.parent == nil {
		return "the root module"
	}
	return string(m.Path)
}

func (m *module) namesOf(kind nodeKind) []string {
	var names []string
	for _, n := range m.nodes {
		if n.kind == kind {
			names = append(names, n.name)
		}
	}
	return names
}

func (m *module) declared(kind nodeKind, what string, ref *eval.Ref) (*node, hcl.Diagnostics) {
	if n := m.named[name{kind, ref.Name}]; n != nil {
		return n, nil
	}
	return nil, undeclared(ref, what, ref.Name, m, m.namesOf(kind))
}

func undeclared(ref *eval.Ref, what, given string, in *module, names []string) hcl.Diagnostics {
	hint := diag.Suggest(given, names)
	if hint == "" {
		hint = " Declare it, or correct the name."
	}
	return diag.Error(ref.Range, "Reference to undeclared "+what, fmt.Sprintf("No %s named %q is declared in %s.%s", what, given, in, hint))
}

// outputNamed is the output that a reference to the module's call spells out, or "".
func (m *module) outputNamed(ref *eval.Ref) string {
	rest := ref.Rest
	if mode := m.call.repeat.mode; mode == byCount || mode == byForEach {
		if len(rest) == 0 || isAttribute(rest[0]) {
			return ""
		}
		rest = rest[1:]
	}
	if len(rest) == 0 || !isAttribute(rest[0]) {
		return ""
	}
	return rest[0].(hcl.TraverseAttr).Name
}

func (m *module) resolveOutput(ref *eval.Ref) (*node, hcl.Diagnostics) {
	label := m.outputNamed(ref)
	output := m.named[name{outputNode, label}]
	if output == nil {
		// A missing output is left to evaluation, where try can catch it.
		return m.whole, nil
	}
	if why := m.Module.Outputs[label].Deprecated; why != "" {
		return output, m.Deprecation(ref.Range, "Value derived from a deprecated source",
			fmt.Sprintf("The output %q of %s is deprecated: %s", label, m, why))
	}
	return output, nil
}

func (m *module) resolveResource(ref *eval.Ref, from *node) (*node, hcl.Diagnostics) {
	n := m.resources[ref.Resource]
	if n == nil {
		var names []string
		for r := range m.resources {
			names = append(names, r.String())
		}
		return nil, undeclared(ref, "resource", ref.Resource.String(), m, names)
	}
	if check := n.resource.Check; check != nil && from != nil && from != m.named[name{checkNode, check.Name}] {
		return nil, diag.Error(ref.Range, "Reference to scoped resource",
			fmt.Sprintf("%s belongs to check %q. Move it out of that block to use it elsewhere.", n.name, check.Name))
	}
	rest, mode := ref.Rest, n.repeat.mode
	if n.resource.schema == nil || len(rest) == 0 {
		return n, nil
	}
	switch keyed := mode == byCount || mode == byForEach; {
	case keyed && isAttribute(rest[0]):
		key := map[repeatMode]string{byCount: "count.index", byForEach: "each.key"}[mode]
		return nil, diag.Error(ref.Range, "Missing resource instance key",
			fmt.Sprintf("%s has several instances, so pick one before its attributes, as in %s[%s].", n.name, n.name, key))
	case keyed:
		rest = rest[1:]
	case !isAttribute(rest[0]):
		return nil, diag.Error(ref.Range, "Unexpected resource instance key",
			fmt.Sprintf("%s sets neither count nor for_each, so it has no keys. Remove the brackets.", n.name))
	}
	return n, n.resource.schema.CheckTraversal(rest)
}

func (n *node) is(mode addr.Mode) bool { return n.kind == resourceNode && n.resource.Addr.Mode == mode }

func errorsOnly(diags hcl.Diagnostics) hcl.Diagnostics {
	return slices.DeleteFunc(diags, func(d *hcl.Diagnostic) bool { return d.Severity != hcl.DiagError })
}
