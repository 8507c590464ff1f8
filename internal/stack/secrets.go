package stack

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/stack/unit"
)

// A secret that comes in as an input is veiled in the plan. But a state has no such mark, and
// neither has what a provider or a hook prints, so the text is hidden as well.

// secretsOf lists the sensitive strings that may reach a unit: in its inputs, in its dependencies'
// outputs, and those that its dependencies were given in this run and may have passed on unmarked.
func (j *job) secretsOf(ctx context.Context, c *unit.Config) []string {
	var secrets []string
	for _, input := range c.Inputs {
		secrets = appendSecrets(secrets, input.Value, false)
	}
	for _, d := range j.Dependencies(ctx, j.unit) {
		d.mu.Lock()
		if secrets = append(secrets, d.secrets...); d.stored != nil {
			secrets = appendSecrets(secrets, d.stored.value(), false)
		}
		d.mu.Unlock()
	}
	slices.Sort(secrets)
	return slices.Compact(secrets)
}

// Secrets lists the sensitive strings in a value, plainly and as JSON has them.
func Secrets(v cty.Value) []string { return appendSecrets(nil, v, false) }

func appendSecrets(secrets []string, v cty.Value, secret bool) []string {
	secret = secret || v.IsMarked()
	switch v, _ = v.Unmark(); {
	case !v.IsKnown() || v.IsNull():
	case v.CanIterateElements():
		for _, element := range v.Elements() {
			secrets = appendSecrets(secrets, element, secret)
		}
	case secret && v.Type() == cty.String:
		quoted, _ := json.Marshal(v.AsString()) // as TF_VAR_ variables spell it inside a map or list
		secrets = append(secrets, v.AsString(), string(quoted[1:len(quoted)-1]))
	}
	return secrets
}

func (u *Unit) keepSecrets(secrets []string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.secrets = secrets
}
