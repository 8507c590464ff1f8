package engine

import (
	"fmt"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/mark"
)

// An argument such as host = one(server[*].address) is null once the server is gone, and the provider
// then falls back on a default address, where it would delete the wrong objects or find none.
// A server that was never switched on gives the same null, and that default is then meant. So the
// state notes for each object which such blocks had instances: its footing.

func (n *node) findFooting() []*node {
	var footing []*node
	seen := map[*node]bool{}
	for stack := []*node{n}; len(stack) > 0; stack = stack[1:] {
		for _, e := range stack[0].edges {
			if seen[e.to] || e.kind != referenceEdge && stack[0].kind != wholeNode {
				continue
			}
			if seen[e.to] = true; !e.to.is(addr.Managed) {
				stack = append(stack, e.to)
			} else if e.to.repeat.mode != single || e.to.module.repeated {
				footing = append(footing, e.to)
			}
		}
	}
	slices.SortFunc(footing, byRank)
	return footing
}

// footingOf is what the state notes for an object of the provider, which is nil for an empty configuration.
func (w *walk) footingOf(provider *node) (addresses []string) {
	if provider == nil {
		return nil
	}
	for _, n := range provider.provider.footing {
		if w.populated[n.id].Load() {
			addresses = append(addresses, n.resource.address)
		}
	}
	return addresses
}

// checkFooting refuses a delete whose provider has a blank argument, and has lost the object's footing.
func (p *planner) checkFooting(s subject) hcl.Diagnostics {
	if s.cell == nil || !s.known {
		return nil
	}
	w, provider := s.cell.walk, s.cell.node
	for _, n := range provider.provider.footing {
		there := w.populated[n.id].Load()
		if past, ok := w.phase.(*recaller); ok { // which expands only the blocks that it reads
			there = past.keys().blocks[n.resource.block]
		}
		if there || !slices.Contains(p.stored.Objects[s.addr].Footing, n.resource.address) {
			continue
		}
		config, _ := mark.Strip(s.value)
		for path, v := range cty.DeepValues(config) {
			if at := provider.body.RangeOf(path); (v.IsNull() || v.RawEquals(cty.StringVal(""))) && provider.body.ArgumentAt(at) != "" {
				return diag.Error(at, "Provider configuration has lost its source", fmt.Sprintf(
					"%s was made through %s, configured from %s, which is gone. This argument is now empty, so the provider could fall back on another server. "+
						"Give the argument a value; or, if the object is gone too, forget it with terrace state rm.", s.addr, s.cell, n))
			}
		}
	}
	return nil
}
