package config

import (
	"iter"
	"maps"
	"slices"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/diag"
)

// All yields t and every module below it: callers before what they call, and calls by name.
func (t *Tree) All() iter.Seq[*Tree] {
	return func(yield func(*Tree) bool) { t.walk(yield) }
}

func (t *Tree) walk(yield func(*Tree) bool) bool {
	if !yield(t) {
		return false
	}
	for _, name := range slices.Sorted(maps.Keys(t.Children)) {
		if !t.Children[name].walk(yield) {
			return false
		}
	}
	return true
}

// Descendant is the module at a path relative to t, or nil.
func (t *Tree) Descendant(path addr.Module) *Tree {
	for _, name := range path.Calls() {
		if t = t.Children[name]; t == nil {
			return nil
		}
	}
	return t
}

// Deprecation is the warning about using one of the module's deprecated variables or outputs.
func (t *Tree) Deprecation(at hcl.Range, summary, detail string) hcl.Diagnostics {
	warning := diag.Warning(at, summary, detail)
	warning[0].Extra = diag.InLocalModule
	for ; t.Call != nil; t = t.Parent {
		if !IsLocalSource(t.Source) {
			warning[0].Extra = diag.InFetchedModule
		}
	}
	return warning
}

// Needed is what a whole tree asks of one provider.
type Needed struct {
	Constraints []string  // each as written, such as ">= 1.2, < 2.0", without repeats
	Host        string    // the host, if any module spells it out
	Range       hcl.Range // the first place that asks for it; a declaration if the module has one
}

// Requirements lists the providers that the tree declares or uses, by canonical address.
// The built-in provider is left out.
func (t *Tree) Requirements() map[addr.Provider]*Needed {
	needs := requirements{}
	seen := map[*Module]bool{}
	for node := range t.All() {
		if !seen[node.Module] {
			seen[node.Module] = true
			needs.addModule(node.Module)
		}
	}
	for _, i := range t.Module.Imports {
		// The configuration of this resource is yet to be generated.
		if i.Provider == nil && i.To.Module == "" && t.Module.Resources[i.To.Resource] == nil {
			needs.add(t.Module.ProviderFor(impliedProvider(i.To.Type).Name), "", i.Range)
		}
	}
	delete(needs, addr.Builtin)
	return needs
}

type requirements map[addr.Provider]*Needed

func (needs requirements) addModule(m *Module) {
	for _, name := range slices.Sorted(maps.Keys(m.Requirements)) {
		r := m.Requirements[name]
		if needed := needs.add(r.Source.Canonical(), r.Version, r.Range); r.HostGiven && needed.Host == "" {
			needed.Host = r.Source.Host
		}
	}
	for _, p := range slices.SortedFunc(maps.Values(m.Providers), func(a, b *Provider) int { return compareRanges(a.Range, b.Range) }) {
		needs.add(m.ProviderFor(p.Name), p.Version, p.Range)
	}
	first := map[string]hcl.Range{}
	for _, ref := range m.providerUses() {
		if at, ok := first[ref.Name]; !ok || compareRanges(ref.Range, at) < 0 {
			first[ref.Name] = ref.Range
		}
	}
	for name, at := range first {
		needs.add(m.ProviderFor(name), "", at)
	}
}

func (needs requirements) add(p addr.Provider, constraint string, at hcl.Range) *Needed {
	needed := needs[p]
	if needed == nil {
		needed = &Needed{Range: at}
		needs[p] = needed
	}
	if constraint != "" && !slices.Contains(needed.Constraints, constraint) {
		needed.Constraints = append(needed.Constraints, constraint)
	}
	return needed
}
