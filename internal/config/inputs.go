package config

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/limit"
)

// Input is a root variable's value before conversion.
type Input struct {
	Value  cty.Value
	Range  hcl.Range // where a file gave it
	Origin string    // such as "-var" or "TF_VAR_x", when no file gave it
	// Automatic ranks one in VarSources.Base as the first .auto.tfvars file.
	Automatic bool
}

// VarOption is one -var or -var-file option.
type VarOption struct {
	File bool   // it is -var-file
	Text string // NAME=VALUE, or the file's path
}

// VarSources is where root variables come from. Later sources win: Base, then TF_VAR_ in Env, then
// terraform.tfvars, terraform.tfvars.json and the auto files in Dir by name, then Options.
type VarSources struct {
	Base    map[string]Input // ready-made values, which may be unknown or marked; undeclared names are dropped
	Env     environ.Env
	Dir     string // absolute; relative -var-file paths start here
	Options []VarOption
	// Read, if not nil, keeps the files that have been read, for a later call: one may be a pipe.
	Read map[string][]byte
}

// Gathered is the values given for a root module's variables.
type Gathered struct {
	Inputs map[string]Input
	// Files has the variables files for source snippets, with the values that may be secret blanked out.
	Files map[string]*hcl.File
}

// gatherer parses a value only once it has won, so a bad one that is overridden is no error.
type gatherer struct {
	decoder
	dir     string
	open    bool // undeclared variables are taken too
	winners map[string]func() (Input, hcl.Diagnostics)
	files   map[string]*hcl.File
	read    map[string][]byte
}

// GatherVariables finds the value given for each variable of a root module. It neither converts
// them nor minds those that are missing.
func GatherVariables(root *Module, s VarSources) (Gathered, hcl.Diagnostics) {
	return gather(root, s, false)
}

// GatherAnyVariables is GatherVariables for a test, which may use variables that nothing declares.
func GatherAnyVariables(declared map[string]*Variable, s VarSources) (Gathered, hcl.Diagnostics) {
	return gather(&Module{Variables: maps.Clone(declared)}, s, true)
}

// variable returns a variable's declaration, or nil if it has none and needs one.
func (g *gatherer) variable(name string) *Variable {
	if g.module.Variables[name] == nil && g.open {
		// Nothing says that it is not a secret, so its value is kept out of messages.
		g.module.Variables[name] = &Variable{Name: name, Sensitive: true}
	}
	return g.module.Variables[name]
}

func gather(root *Module, s VarSources, open bool) (Gathered, hcl.Diagnostics) {
	g := &gatherer{decoder: decoder{module: root}, dir: s.Dir, open: open, read: s.Read, winners: map[string]func() (Input, hcl.Diagnostics){}, files: map[string]*hcl.File{}}
	inputs := map[string]Input{}
	for name := range root.Variables {
		if input, ok := s.Base[name]; ok {
			inputs[name] = input
		}
	}
	for key, text := range s.Env {
		if name, ok := strings.CutPrefix(key, "TF_VAR_"); ok && g.variable(name) != nil {
			g.offerText(g.variable(name), text, key)
		}
	}
	for _, name := range automaticVarFiles(s.Dir) {
		if g.file(name); !strings.Contains(name, ".auto.") {
			maps.DeleteFunc(g.winners, func(variable string, _ func() (Input, hcl.Diagnostics)) bool { return s.Base[variable].Automatic })
		}
	}
	for _, option := range s.Options {
		if option.File {
			g.file(option.Text)
		} else {
			g.option(option.Text)
		}
	}
	for name, parse := range g.winners {
		input, diags := parse()
		if !g.ok(diags) {
			input.Value = cty.DynamicVal
		}
		if v := root.Variables[name]; v.Deprecated != "" && !input.Value.IsNull() {
			g.warn(cmp.Or(input.Range, v.Range), v.deprecation(), v.Deprecated)
		}
		inputs[name] = input
	}
	return Gathered{inputs, g.files}, tidy(g.diags)
}

// Missing lists, by name, the required variables that have no input.
func (m *Module) Missing(inputs map[string]Input) []*Variable {
	var missing []*Variable
	for _, name := range slices.Sorted(maps.Keys(m.Variables)) {
		if _, given := inputs[name]; !given && m.Variables[name].Required() {
			missing = append(missing, m.Variables[name])
		}
	}
	return missing
}

// Parse reads a value typed on the command line, in the environment or at a prompt.
func (v *Variable) Parse(text, origin string) (Input, hcl.Diagnostics) {
	if v.Literal {
		return Input{Value: cty.StringVal(text), Origin: origin}, nil
	}
	input := Input{Value: cty.DynamicVal, Origin: origin}
	expr, diags := ParseExpression([]byte(text), origin)
	if !diags.HasErrors() {
		input.Value, diags = expr.Value(nil)
	}
	if !diags.HasErrors() {
		return input, nil
	}
	return input, diag.Error(v.Range, "Invalid value for input variable", fmt.Sprintf(
		`The value of var.%s from %s is not a constant expression. %sWrite it as in a .tfvars file, such as ["a", "b"] or {key = "value"}, and quote it for the shell.`,
		v.Name, origin, v.cause(diags)))
}

// cause repeats the parser's complaint, unless that might quote a secret.
func (v *Variable) cause(diags hcl.Diagnostics) string {
	if v.secret() {
		return ""
	}
	return diags[0].Summary + ": " + diags[0].Detail + " "
}

func (g *gatherer) offerText(v *Variable, text, origin string) {
	g.winners[v.Name] = func() (Input, hcl.Diagnostics) {
		if v.Type == cty.NilType {
			return guessInput(v, text, origin), nil
		}
		return v.Parse(text, origin)
	}
}

// guessInput reads text for a variable that nothing declares. It is a string, unless it is a
// collection, or a number or bool that converts back to the same text: 1.10 and 007 stay as they are.
func guessInput(v *Variable, text, origin string) Input {
	input, diags := v.Parse(text, origin)
	if !diags.HasErrors() && !input.Value.IsNull() {
		if back, err := convert.Convert(input.Value, cty.String); err != nil || back.AsString() == text {
			return input
		}
	}
	return Input{Value: cty.StringVal(text), Origin: origin}
}

func (g *gatherer) option(text string) {
	name, value, ok := strings.Cut(text, "=")
	switch v := g.variable(name); {
	case !ok:
		// The text is not repeated: it may be a secret that lost its name.
		g.fail(hcl.Range{}, "Invalid -var option", "A -var option has no equals sign. Write -var NAME=VALUE.")
	case v == nil:
		g.fail(hcl.Range{}, "Value for undeclared variable",
			fmt.Sprintf("A -var option sets %q, but the root module has no such variable. Declare it, or drop the option.%s", name, g.module.suggestVariable(name)))
	default:
		g.offerText(v, value, "-var")
	}
}

func automaticVarFiles(dir string) []string {
	// Loading the module has reported a directory that cannot be read.
	entries, _ := os.ReadDir(dir)
	var fixed, auto []string
	for _, entry := range entries {
		switch stem := strings.TrimSuffix(entry.Name(), ".json"); {
		case entry.IsDir() || strings.HasPrefix(stem, ".#") || strings.HasPrefix(stem, "._"):
		case stem == "terraform.tfvars":
			fixed = append(fixed, entry.Name())
		case strings.HasSuffix(stem, ".auto.tfvars"):
			auto = append(auto, entry.Name())
		}
	}
	return append(fixed, auto...)
}

func (g *gatherer) file(name string) {
	path := name
	if !filepath.IsAbs(path) {
		// Join would resolve ".." by the text, which is wrong below a link.
		path = g.dir + string(filepath.Separator) + name
	}
	src, ok := g.read[path]
	if !ok {
		var err error
		if src, err = limit.Source.ReadFile(path); err != nil {
			g.fail(hcl.Range{}, "Failed to read variables file", fmt.Sprintf("Cannot read %s: %s.", name, diag.WithoutPath(err)))
			return
		}
	}
	if g.read != nil {
		g.read[path] = src
	}
	file, diags := ParseFile(src, name)
	var attrs hcl.Attributes
	if g.ok(diags) {
		attrs, diags = file.Body.JustAttributes()
		g.ok(diags)
	}
	if diags.HasErrors() {
		// Nothing says where the secrets are in a file that does not parse.
		if !slices.ContainsFunc(slices.Collect(maps.Values(g.module.Variables)), (*Variable).secret) {
			g.files[name] = file
		}
		return
	}
	shown := &hcl.File{Body: file.Body, Bytes: bytes.Clone(file.Bytes)}
	g.files[name] = shown
	var undeclared []*hcl.Attribute
	for _, attr := range inOrder(attrs) {
		v := g.variable(attr.Name)
		if v == nil || v.secret() {
			blank(attr.Expr.Range().SliceBytes(shown.Bytes))
		}
		if v == nil {
			undeclared = append(undeclared, attr)
			continue
		}
		g.winners[v.Name] = func() (Input, hcl.Diagnostics) { return v.fromFile(attr.Expr) }
	}
	g.warnUndeclared(undeclared)
}

func (v *Variable) fromFile(expr hcl.Expression) (Input, hcl.Diagnostics) {
	value, diags := expr.Value(nil)
	if diags.HasErrors() {
		diags = diag.Error(*cmp.Or(diags[0].Subject, expr.Range().Ptr()), "Invalid value for input variable",
			fmt.Sprintf("%sThe value of var.%s must be a constant, with strings in quotes and no references or functions.", v.cause(diags), v.Name))
	}
	return Input{Value: value, Range: expr.Range()}, diags
}

// blank keeps every offset and line, so that ranges still hold.
func blank(src []byte) {
	for i, c := range src {
		if c != '\n' && c != '\r' {
			src[i] = '*'
		}
	}
}

// warnUndeclared warns once for a file, since one is often shared by many root modules.
func (g *gatherer) warnUndeclared(attrs []*hcl.Attribute) {
	if len(attrs) == 0 {
		return
	}
	names := make([]string, len(attrs))
	for i, attr := range attrs {
		names[i] = fmt.Sprintf("%q", attr.Name)
	}
	g.warn(attrs[0].NameRange, "Value for undeclared variable", fmt.Sprintf(
		"The root module does not declare %s, so the value is not used. Declare it, or remove it from this file.%s", strings.Join(names, " or "), g.module.suggestVariable(attrs[0].Name)))
}
