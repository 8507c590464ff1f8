package fleet

import (
	"context"
	"maps"
	"regexp"
	"slices"

	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/engine"
	"github.com/terrace-iac/terrace/internal/explain"
)

// One refresh serves both plans, unless the new version may look for the objects somewhere else.

// providerFiles is the text of the files that configure providers, and of all that those settings rest on.
func (s *side) providerFiles(ctx context.Context, e *engine.Engine) []string {
	g, _ := e.Outline(ctx)
	if g == nil {
		return nil // its plan says why
	}
	var providers []int
	for i, n := range g.Nodes {
		if n.Kind == explain.Provider {
			providers = append(providers, i)
		}
	}
	texts := map[string]string{}
	for i, reached := range g.Digraph(explain.AnyEdge).Reach(providers) {
		if name := g.Nodes[i].At.Filename; reached && texts[name] == "" && s.files[name] != nil {
			texts[name] = string(s.files[name].Bytes)
		}
	}
	return slices.Sorted(maps.Values(texts))
}

// sameSettings reports whether the providers of two sides are sure to be configured alike.
func sameSettings(old, next *side) bool {
	readsFiles := regexp.MustCompile(`file\w*\(`).MatchString
	return slices.Equal(old.settings, next.settings) && !slices.ContainsFunc(next.settings, readsFiles) &&
		maps.EqualFunc(old.variables, next.variables, func(a, b config.Input) bool { return a.Value.RawEquals(b.Value) })
}
