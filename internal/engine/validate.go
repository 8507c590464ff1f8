package engine

import (
	"context"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/mark"
)

// validator is the phase that checks each block once, for any values of its variables and keys.
type validator struct{}

// Validate checks the configuration with no state, no variable values and no configured provider.
func (e *Engine) Validate(ctx context.Context) hcl.Diagnostics {
	diags := e.load(ctx)
	if e.blocks == nil {
		return diags
	}
	r := e.newRun(ctx)
	// Variables are unknown here, so a block gives the same result wherever its module is called.
	r.validate(firstOfEach(e.blocks.nodes, map[*code]bool{}))
	return tidy(append(diags, r.finish()...))
}

// firstOfEach picks one node for each piece of code that is not done yet.
func firstOfEach(nodes []*node, done map[*code]bool) []*node {
	var picked []*node
	for _, n := range nodes {
		own := n.code
		if n.argument != nil {
			own = n.argument
		}
		if !done[own] || n.component.cyclic && !done[nil] {
			done[own], picked = true, append(picked, n)
		}
	}
	return picked
}

func (r *run) validate(nodes []*node) {
	if len(nodes) == 0 {
		return
	}
	w := r.newWalk(validating, validator{}, clock{})
	steps := make([]*step, len(nodes))
	for i, n := range nodes {
		steps[i] = w.every(n)
	}
	r.perform(steps...)
}

// validateUnreached validates the blocks that have no instance in the plan, as the peers do.
func (p *planner) validateUnreached() {
	if p.failed() {
		return
	}
	done := map[*code]bool{nil: true}
	var unreached []*node
	for _, n := range p.blocks.nodes {
		reached := false
		for c := range p.cellsOf(n) {
			reached = reached || n.kind != resourceNode && c.Succeeded() ||
				n.kind == resourceNode && slices.ContainsFunc(c.instances, func(i *instance) bool { return i.Succeeded() && !i.skipped })
		}
		if reached && len(n.provisioners) == 0 { // planning does not evaluate provisioners
			done[n.code] = true
		} else if n.kind <= resourceNode {
			unreached = append(unreached, n)
		}
	}
	p.validate(firstOfEach(unreached, done))
}

// expand implements phase: whatever its keys, a block gets one instance that stands for any.
func (validator) expand(c *cell) {
	mode := c.node.repeat.mode
	c.evaluateKeys()
	c.unknown = mode == byCount || mode == byForEach
	c.repetitions = []repetition{{vague: c.unknown}}
}

// anyInstances stands for a repeated call. Its type lets validation catch an output that the module lacks.
func (n *node) anyInstances() cty.Value {
	outputs := map[string]cty.Type{}
	for label := range n.child.Module.Outputs {
		outputs[label] = cty.DynamicPseudoType
	}
	switch n.repeat.mode {
	case byCount:
		return cty.UnknownVal(cty.List(cty.Object(outputs)))
	case byForEach:
		return cty.UnknownVal(cty.Map(cty.Object(outputs)))
	default:
		return cty.DynamicVal
	}
}

// visit implements phase.
func (validator) visit(i *instance) {
	n, r := i.cell.node, i.reader()
	i.value = n.resource.placeholder()
	config, ok := i.configure(r)
	if !ok || !i.conclude() {
		return
	}
	i.cell.limit(&i.step)
	r.self = i.value
	if i.stopped(r.validateProvisioners(n.provisioners)) {
		return
	}
	source := n.resource.binding.addr.Provider
	client, err := i.run.pool.plain(i.run.calls, source)
	if err != nil {
		i.fail(startFailure(source, err))
		return
	}
	s := i.subject(nil)
	s.addr.Module = addr.ModuleInstance(n.module.Path)
	i.stopped(s.validate(client, config.value))
}

func (c *cell) validateProvider() {
	a := c.node.provider.addr
	if c.stopped(c.node.provider.problems) {
		return
	}
	client, err := c.run.pool.plain(c.run.calls, a.Provider)
	if err != nil {
		c.fail(startFailure(a.Provider, err))
		return
	}
	config, _ := mark.Strip(c.settings[0].value)
	c.stopped(locate(client.ValidateConfig(c.run.calls, config), a.String(), c.node.body))
}
