package engine

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/explain"
	"github.com/terrace-iac/terrace/internal/graph"
	"github.com/terrace-iac/terrace/internal/plan"
	"github.com/terrace-iac/terrace/internal/state"
)

// Graph is the order among instances. It configures no provider, and a cycle is no error.
// With a plan it has that plan's keys, actions and deletes. With nil, every resource is unknown,
// and what cannot be evaluated is a warning.
func (e *Engine) Graph(ctx context.Context, p *plan.Plan) (*explain.Graph, hcl.Diagnostics) {
	v, diags := e.Evaluator(ctx, &state.State{}, p)
	if diags.HasErrors() {
		return nil, diags
	}
	x := &exporter{Graph: &explain.Graph{Plan: p}, surveyor: &surveyor{recaller: v.phase, unexpanded: map[string]bool{}},
		steps: map[*step]*explain.Node{}, everywhere: map[*node]*explain.Node{}, groups: map[*component][2]*explain.Node{},
		called: map[callPart]*explain.Node{}, places: map[*moduleInstance]location{}}
	if p != nil {
		for _, u := range p.Unexpanded {
			x.unexpanded[u.Under.String()] = true
		}
	}
	r := e.newRun(ctx)
	r.scheduler.Cycle = func([]graph.Link[*hcl.Range]) {}
	x.walk = r.newWalk(recalling, x.surveyor, clock{planned: v.clock.planned})
	if p == nil || p.Mode != plan.Destroy {
		x.survey(x.walk)
		x.addInstances()
	}
	if p != nil {
		x.addActions(p)
	}
	found := r.finish()
	if ctx.Err() != nil {
		return nil, found
	}
	if p == nil {
		diags = append(diags, asWarnings(found)...)
	}
	return x.Graph, diags
}

// exporter copies the waits that a walk would make (see cell.await) into a graph.
type exporter struct {
	*explain.Graph
	*surveyor
	walk *walk

	steps      map[*step]*explain.Node
	everywhere map[*node]*explain.Node
	called     map[callPart]*explain.Node
	groups     map[*component][2]*explain.Node // ready and done
	places     map[*moduleInstance]location
}

type callPart struct {
	call *cell
	node *node
}

// location is where a module instance is.
type location struct {
	address addr.ModuleInstance // with [*] for an unknown key
	scopes  []explain.Scope
}

func (r repetition) suffix(mode repeatMode) string {
	if r.vague && mode != single && mode != byEnabled {
		return "[*]"
	}
	return r.key.String()
}

// enter is the location of one instance of a module that is called here.
func (l location) enter(call, key string) location {
	whole := l.address.Child(call, addr.NoKey)
	if key != "" {
		l.scopes = within(l.scopes, string(whole), explain.InBlock)
	}
	return location{whole + addr.ModuleInstance(key), within(l.scopes, string(whole)+key, explain.InModule)}
}

func (x *exporter) addInstances() {
	for _, in := range x.modules[1:] {
		x.places[in] = x.places[in.caller].enter(in.call.name, in.suffix(in.call.repeat.mode))
	}
	for c := range cellsIn(x.modules) {
		x.addCell(c)
	}
	for c := range cellsIn(x.modules) {
		x.linkCell(c)
	}
}

func (x *exporter) describe(c *cell) explain.Node {
	at := x.places[c.in]
	return c.node.export(c.node.addressIn(at.address), at.scopes)
}

func (x *exporter) addCell(c *cell) {
	own, mode := x.describe(c), c.node.repeat.mode
	if c.node.kind != resourceNode {
		x.steps[&c.step] = x.Add(own)
		return
	}
	if !c.expand.Succeeded() {
		c.instances = []*instance{{repetition: repetition{vague: true}, cell: c}}
		defer func() { x.steps[&c.expand] = x.steps[&c.instances[0].step] }()
	}
	if len(c.instances) == 1 && c.instances[0].suffix(mode) == "" {
		only := x.Add(own)
		x.steps[&c.step], x.steps[&c.instances[0].step] = only, only
		return
	}
	own.Scopes = within(own.Scopes, own.Address, explain.InBlock)
	all := x.junction(own, explain.RoleAll)
	x.steps[&c.step] = all
	for _, i := range c.instances {
		own.Address = all.Address + i.suffix(mode)
		x.steps[&i.step] = x.Add(own)
		addPart(all, x.steps[&i.step], i.key)
	}
}

func addPart(whole, part *explain.Node, key addr.Key) {
	whole.Edges = append(whole.Edges, explain.Edge{To: part, Kind: explain.Part, At: whole.At, Key: key.String()})
}

func (x *exporter) junction(like explain.Node, role string) *explain.Node {
	like.Kind, like.Role = explain.Junction, role
	return x.Add(like)
}

// mostCopied is how many edges a block's instances may repeat before one junction stands for them.
const mostCopied = 100_000

func (x *exporter) linkCell(c *cell) {
	n, own := c.node, x.steps[&c.step]
	var shared []explain.Edge
	for _, e := range n.edges {
		if !n.tracked[e.ref] {
			shared = x.appendEdge(shared, c, e)
		}
	}
	if len(n.component.members) > 1 {
		shared = append(shared, explain.Edge{To: x.group(n.component)[0], Kind: explain.Group, At: n.at})
	}
	if n.kind != resourceNode {
		own.Edges = x.withReads(shared, c, &c.step)
		return
	}
	if !c.expand.Succeeded() { // all that is known of it is what its keys read
		only := x.steps[&c.expand]
		only.Edges = x.withReads(shared, c, &c.expand)
		return
	}
	if n.component.cyclic {
		shared = append(shared, explain.Edge{To: x.nodeOf(&c.expand), Kind: explain.Part, At: n.at})
	}
	if len(c.instances) == 0 {
		own.Edges = shared
	}
	if len(c.instances) > 1 && len(c.instances)*len(shared) > mostCopied {
		start := x.junction(*own, explain.RoleStart)
		start.Edges, shared = shared, []explain.Edge{{To: start, Kind: explain.Part, At: n.at}}
	}
	for _, i := range c.instances {
		from, probes := x.steps[&i.step], x.probes[i]
		from.Edges = x.withReads(slices.Clone(shared), c, probes[0])
		if probes[1] != nil {
			from.Edges = append(from.Edges, slices.DeleteFunc(x.withReads(nil, c, probes[1]), func(e explain.Edge) bool { return e.To == from })...)
		}
	}
}

// appendEdge adds a static edge as one cell has it.
func (x *exporter) appendEdge(edges []explain.Edge, c *cell, e edge) []explain.Edge {
	n, to, exported := c.node, e.to, c.node.exportEdge(e)
	in := c.in.near(to)
	switch {
	case n.kind == wholeNode && exported.Kind == explain.Inside && len(n.edges) > 1:
		return edges // its contents say that
	case in.module == to.module:
		exported.To = x.steps[&in.cell(to).step]
	default:
		exported.To = x.inEach(in.cell(to.module.call), to)
	}
	if edges = append(edges, exported); to.component == n.component || e.kind == calculatedEdge || n.kind == wholeNode {
		return edges
	}
	if len(to.component.members) > 1 {
		edges = append(edges, explain.Edge{To: x.group(to.component)[1], Kind: explain.Group, At: *e.at})
	}
	if in.repeated && e.kind != moduleEdge && !n.waitsNear(e) {
		edges = append(edges, explain.Edge{To: x.every(to), Kind: explain.Siblings, At: *e.at})
	}
	return edges
}

// inEach stands for a node in each module instance that one call makes.
func (x *exporter) inEach(call *cell, n *node) *explain.Node {
	if call.node.repeat.mode == single {
		return x.steps[&call.modules[0].cell(n).step]
	}
	key := callPart{call, n}
	if x.called[key] == nil {
		at := x.places[call.in]
		address := at.address.Child(call.node.name, addr.NoKey)
		like := n.export(n.addressIn(address), within(at.scopes, string(address), explain.InBlock))
		x.called[key] = x.junction(like, "every instance")
		for _, in := range call.modules {
			addPart(x.called[key], x.steps[&in.cell(n).step], in.key)
		}
		if len(call.modules) == 0 {
			addPart(x.called[key], x.steps[&call.step], addr.NoKey)
			x.passThrough(x.called[key], n)
		}
	}
	return x.called[key]
}

// passThrough gives a node of a module with no instances the waits that lead out of that module.
func (x *exporter) passThrough(from *explain.Node, n *node) {
	inside := func(other *node) bool { return n.module.Path.Contains(other.module.Path) }
	nearest([]edge{{to: n}}, func(within *node) bool {
		for _, e := range within.edges {
			if inside(within) && !inside(e.to) && e.kind <= dependsOnEdge && e.to.component != within.component {
				exported := within.exportEdge(e)
				exported.To = x.every(e.to)
				from.Edges = append(from.Edges, exported)
			}
		}
		return inside(within)
	})
}

// withReads adds the waits that evaluation decides, as a step was seen to make them. Where it could
// not be seen through, each reference that it did not get to may wait for its whole block.
func (x *exporter) withReads(edges []explain.Edge, c *cell, s *step) []explain.Edge {
	n := c.node
	if n.tracked == nil {
		return edges
	}
	for _, seen := range x.waits[s] {
		to := cellOf(seen.on).node
		if seen.at == nil || to.kind == gateNode || seen.at == &n.at {
			continue
		}
		e := x.exportRead(n, seen)
		calculated := e.Kind == explain.DependsOn && slices.ContainsFunc(n.edges, func(e edge) bool {
			return e.kind == calculatedEdge && e.at.Overlaps(*seen.at) && to.kind > localNode
		})
		if to.component == n.component || calculated {
			edges = append(edges, e)
		}
	}
	if s != nil && s.Succeeded() && s.hidden == nil {
		return edges
	}
	for _, e := range n.edges {
		if n.tracked[e.ref] && !slices.ContainsFunc(edges, func(made explain.Edge) bool { return made.At.Overlaps(*e.at) && made.To.Role != explain.RoleKeys }) {
			edges = x.appendEdge(edges, c, e)
		}
	}
	return edges
}

func (x *exporter) exportRead(n *node, seen sighting) explain.Edge {
	e := explain.Edge{To: x.nodeOf(seen.on), Kind: explain.Reference, At: *seen.at, Argument: n.argumentAt(*seen.at)}
	if e.Argument == string(explain.DependsOn) {
		e.Kind = explain.DependsOn
	}
	return e
}

func cellOf(s *step) *cell {
	if s.instance != nil {
		return s.instance.cell
	}
	return s.owner.(*cell)
}

// nodeOf finds a step's node. The lesser steps of a cell get theirs on first use.
func (x *exporter) nodeOf(s *step) *explain.Node {
	if found := x.steps[s]; found != nil {
		return found
	}
	c := cellOf(s)
	if c.node.kind == callNode {
		return x.inEach(c, c.node.child.whole)
	}
	own := x.junction(x.describe(c), "")
	x.steps[s] = own
	if c.node.kind == resourceNode {
		own.Role = explain.RoleKeys
		own.Edges = slices.DeleteFunc(x.withReads(nil, c, s), func(e explain.Edge) bool { return !c.node.component.cyclic || e.Possible })
		return own
	}
	// It is a member of a named value, which would be a false cycle if it shared a node with the others.
	own.Role = fmt.Sprintf("part %d", own.Index())
	for _, seen := range x.waits[s] {
		if seen.at == nil || cellOf(seen.on) == c && seen.at == &c.node.at {
			own.Wait(x.nodeOf(seen.on), explain.Part, own.At)
		} else if cellOf(seen.on).node.kind != gateNode {
			own.Edges = append(own.Edges, x.exportRead(c.node, seen))
		}
	}
	if c.in.gate != nil {
		own.Wait(x.steps[&c.in.cell(c.in.gate).step], explain.Inside, c.in.gate.at)
	}
	return own
}

// every stands for a node in all instances of its module.
func (x *exporter) every(n *node) *explain.Node {
	if !n.module.repeated {
		return x.steps[&x.walk.only[n.module.id].cell(n).step]
	}
	if x.everywhere[n] == nil {
		like := n.export(n.String(), nil)
		all := x.junction(like, strings.TrimSpace(like.Role+" in every module instance"))
		for c := range x.walk.cellsOf(n) {
			all.Wait(x.steps[&c.step], explain.Part, n.at)
		}
		all.Wait(x.every(n.module.call), explain.Part, n.at)
		x.everywhere[n] = all
	}
	return x.everywhere[n]
}

// group gives the barriers of a cycle group: what it waits for, and all of it.
func (x *exporter) group(c *component) [2]*explain.Node {
	if found, ok := x.groups[c]; ok {
		return found
	}
	like := explain.Node{Address: "the cycle group of " + c.members[0].String()}
	ready, done := x.junction(like, explain.RoleStart), x.junction(like, explain.RoleAll)
	x.groups[c] = [2]*explain.Node{ready, done}
	for _, n := range c.members {
		done.Wait(x.every(n), explain.Includes, n.at)
	}
	for e := range c.outside() {
		if ready.Wait(x.every(e.to), explain.Group, *e.at); len(e.to.component.members) > 1 {
			ready.Wait(x.group(e.to.component)[1], explain.Group, *e.at)
		}
	}
	return x.groups[c]
}
