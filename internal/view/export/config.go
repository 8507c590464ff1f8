package export

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/provision"
	"github.com/terrace-iac/terrace/internal/view/text"
	"github.com/terrace-iac/terrace/internal/view/value"
)

type configuration struct {
	Providers map[string]*providerConfig `json:"provider_config,omitempty"`
	Root      *configModule              `json:"root_module"`

	schemas value.Schemas
	names   map[*config.Module]map[config.ProviderName]bool
}

type configModule struct {
	Outputs   map[string]configOutput   `json:"outputs,omitempty"`
	Resources []configResource          `json:"resources,omitempty"`
	Calls     map[string]configCall     `json:"module_calls,omitempty"`
	Variables map[string]configVariable `json:"variables,omitempty"`
}

type configOutput struct {
	Sensitive   bool        `json:"sensitive,omitempty"`
	Ephemeral   bool        `json:"ephemeral,omitempty"`
	Deprecated  string      `json:"deprecated,omitempty"`
	Expression  *expression `json:"expression,omitempty"`
	DependsOn   []string    `json:"depends_on,omitempty"`
	Description string      `json:"description,omitempty"`
}

type configVariable struct {
	Type        json.RawMessage `json:"type,omitempty"`
	Default     json.RawMessage `json:"default,omitempty"`
	Description string          `json:"description,omitempty"`
	Required    bool            `json:"required,omitempty"`
	Sensitive   bool            `json:"sensitive,omitempty"`
	Ephemeral   bool            `json:"ephemeral,omitempty"`
	Deprecated  string          `json:"deprecated,omitempty"`
}

// meta is the arguments that resources and module calls share.
type meta struct {
	Count     *expression `json:"count_expression,omitempty"`
	ForEach   *expression `json:"for_each_expression,omitempty"`
	DependsOn []string    `json:"depends_on,omitempty"`
}

type configResource struct {
	Address       string              `json:"address"`
	Mode          string              `json:"mode"`
	Type          string              `json:"type"`
	Name          string              `json:"name"`
	ProviderKey   string              `json:"provider_config_key"`
	Provisioners  []configProvisioner `json:"provisioners,omitempty"`
	Expressions   expressions         `json:"expressions,omitempty"`
	SchemaVersion int64               `json:"schema_version"`
	meta
}

type configProvisioner struct {
	Type        string      `json:"type"`
	Expressions expressions `json:"expressions,omitempty"`
}

type configCall struct {
	Source      string                 `json:"source"`
	Expressions map[string]*expression `json:"expressions,omitempty"`
	meta
	Module  *configModule `json:"module,omitempty"`
	Version string        `json:"version_constraint,omitempty"`
}

// Config is the document of show -config -json.
func Config(tree *config.Tree, schemas value.Schemas) ([]byte, error) {
	return text.JSON(configurationOf(tree, schemas), "")
}

func configurationOf(tree *config.Tree, schemas value.Schemas) *configuration {
	c := &configuration{Providers: map[string]*providerConfig{}, schemas: schemas, names: map[*config.Module]map[config.ProviderName]bool{}}
	c.Root = c.module(tree)
	return c
}

func (c *configuration) module(t *config.Tree) *configModule {
	out := &configModule{Outputs: map[string]configOutput{}, Calls: map[string]configCall{}, Variables: map[string]configVariable{}}
	for name := range c.providerNames(t.Module) {
		c.providerKey(t, name)
	}
	for name, o := range t.Module.Outputs {
		out.Outputs[name] = configOutput{o.Sensitive, o.Ephemeral, o.Deprecated, expressionOf(o.Expr), dependsOn(o.DependsOn), o.Description}
	}
	for name, v := range t.Module.Variables {
		out.Variables[name] = variableOf(v)
	}
	for _, at := range slices.SortedFunc(maps.Keys(t.Module.Resources), func(a, b addr.Resource) int {
		return cmp.Or(cmp.Compare(a.Mode, b.Mode), cmp.Compare(a.String(), b.String()))
	}) {
		out.Resources = append(out.Resources, c.resource(t, t.Module.Resources[at]))
	}
	for name, child := range t.Children {
		call := configCall{Source: child.Source, Expressions: map[string]*expression{}, meta: metaOf(child.Call.Repeat, child.Call.DependsOn), Module: c.module(child)}
		for argument, a := range child.Call.Arguments {
			call.Expressions[argument] = expressionOf(a.Expr)
		}
		if version := constant(child.Call.Version); version != nil {
			call.Version = version.Text
		}
		out.Calls[name] = call
	}
	return out
}

func variableOf(v *config.Variable) configVariable {
	out := configVariable{Description: v.Description, Sensitive: v.Sensitive, Ephemeral: v.Ephemeral, Deprecated: v.Deprecated}
	if v.Type != cty.DynamicPseudoType {
		out.Type = typeOf(v.Type)
	}
	if out.Required = v.Default.Type() == cty.NilType; !out.Required {
		out.Default = value.Of(v.Default).JSON()
	}
	return out
}

func (c *configuration) resource(t *config.Tree, r *config.Resource) configResource {
	out := configResource{
		Address: r.Addr.String(), Mode: r.Addr.Mode.String(), Type: r.Addr.Type, Name: r.Addr.Name,
		ProviderKey: c.providerKey(t, r.Provider.ProviderName), meta: metaOf(r.Repeat, r.DependsOn),
	}
	// A plan that failed, or never reached this block, is worth showing without its arguments.
	if s, err := c.schemas.Resource(t.Module.ProviderFor(r.Provider.Name), r.Addr); err == nil {
		out.Expressions, out.SchemaVersion = expressionsOf(r.Body, s.Block), s.Version
	}
	for _, p := range r.Provisioners {
		out.Provisioners = append(out.Provisioners, configProvisioner{p.Type, expressionsOf(p.Body, provision.Schema(p.Type))})
	}
	return out
}

func metaOf(r config.Repeat, after []config.DependsOn) meta {
	unlessEmpty := func(e *expression) *expression {
		if e == nil || len(e.Constant)+len(e.References) == 0 {
			return nil
		}
		return e
	}
	return meta{unlessEmpty(expressionOf(r.Count)), unlessEmpty(expressionOf(r.ForEach)), dependsOn(after)}
}

// dependsOn lists plain references as they are, and for a calculated one all that it refers to.
func dependsOn(list []config.DependsOn) []string {
	var all []string
	for _, d := range list {
		traversals := []hcl.Traversal{d.Traversal}
		if d.Traversal == nil {
			traversals = d.Expr.Variables()
		}
		for _, t := range traversals {
			all = append(all, value.Traversal(t))
		}
	}
	return all
}
