package eval

import (
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/schema"
)

// Body is a block's body, checked against its schema once and then decoded for each instance.
type Body struct {
	Uses

	shape     *schema.Block
	header    hcl.Range
	absent    map[string]cty.Value // what an empty body gives
	arguments []argument
	children  []children
	asBlocks  bool // attributes may be written as blocks
}

type argument struct {
	name string
	expr *Expr
	ty   cty.Type // with optional attributes where a nested attribute has them
}

// children are the nested blocks of one type, in source order.
type children struct {
	name   string
	nested *schema.Nested
	blocks []child
}

type child struct {
	body  *Body
	label *Expr // for Map nesting

	forEach  *Expr // set on a dynamic block
	iterator string
	refs     []*Ref
}

// CompileBody prepares a body. header is the block's first line, for problems that have no better place.
func CompileBody(body hcl.Body, shape *schema.Block, header hcl.Range) (*Body, hcl.Diagnostics) {
	c := &compiler{}
	b := c.body(body, shape, header, shape.AttributesAsBlocks())
	b.Uses = c.uses()
	return b, c.diags
}

func (c *compiler) body(body hcl.Body, shape *schema.Block, header hcl.Range, asBlocks bool) *Body {
	b := &Body{shape: shape, header: header, asBlocks: asBlocks, absent: shape.Empty().AsValueMap()}
	content, diags := body.Content(syntaxOf(shape, asBlocks))
	c.diags = append(c.diags, diags...)
	attributes := slices.SortedFunc(maps.Values(content.Attributes), func(a, b *hcl.Attribute) int {
		return a.Range.Start.Byte - b.Range.Start.Byte
	})
	for _, a := range attributes {
		b.arguments = append(b.arguments, argument{a.Name, c.expr(a.Expr), configType(shape.Attributes[a.Name])})
	}
	for _, block := range content.Blocks {
		c.child(b, block, content.Attributes, asBlocks)
	}
	for _, name := range slices.Sorted(maps.Keys(shape.Blocks)) {
		if shape.Blocks[name].MinItems > 0 {
			b.childrenOf(name, shape.Blocks[name])
		}
	}
	for name, a := range shape.Attributes {
		if a.Required && asBlocks && blocksFor(a) != nil && content.Attributes[name] == nil && b.find(name) == nil {
			c.diags = append(c.diags, diag.Error(header, "Missing required argument",
				fmt.Sprintf("The argument %q is required, but no definition was found.", name))...)
		}
	}
	return b
}

func syntaxOf(shape *schema.Block, asBlocks bool) *hcl.BodySchema {
	syntax := &hcl.BodySchema{Blocks: []hcl.BlockHeaderSchema{{Type: "dynamic", LabelNames: []string{"type"}}}}
	for name, a := range shape.Attributes {
		either := asBlocks && schema.HoldsObjects(a.Type)
		syntax.Attributes = append(syntax.Attributes, hcl.AttributeSchema{Name: name, Required: a.Required && !either})
		if either {
			syntax.Blocks = append(syntax.Blocks, hcl.BlockHeaderSchema{Type: name})
		}
	}
	for name, nested := range shape.Blocks {
		block := hcl.BlockHeaderSchema{Type: name}
		if nested.Nesting == schema.Map {
			block.LabelNames = []string{"key"}
		}
		syntax.Blocks = append(syntax.Blocks, block)
	}
	return syntax
}

// blocksFor is the shape of the blocks that may stand in for an attribute, or nil if none may.
func blocksFor(a *schema.Attribute) *schema.Nested {
	if a == nil || !schema.HoldsObjects(a.Type) {
		return nil
	}
	nested := &schema.Nested{Block: &schema.Block{Attributes: map[string]*schema.Attribute{}}, Nesting: schema.List}
	if a.Type.IsSetType() {
		nested.Nesting = schema.Set
	}
	for name, ty := range a.Type.ElementType().AttributeTypes() {
		nested.Attributes[name] = &schema.Attribute{Type: ty, Optional: true}
	}
	return nested
}

func configType(a *schema.Attribute) cty.Type {
	if a.Nested == nil {
		return a.Type
	}
	types, optional := map[string]cty.Type{}, []string(nil)
	for name, member := range a.Nested.Attributes {
		types[name] = configType(member)
		if !member.Required {
			optional = append(optional, name)
		}
	}
	return a.Nested.Nesting.Of(cty.ObjectWithOptionalAttrs(types, optional))
}

func (b *Body) find(name string) *children {
	if i := slices.IndexFunc(b.children, func(c children) bool { return c.name == name }); i >= 0 {
		return &b.children[i]
	}
	return nil
}

func (b *Body) childrenOf(name string, nested *schema.Nested) *children {
	if b.find(name) == nil {
		b.children = append(b.children, children{name: name, nested: nested})
	}
	return b.find(name)
}

func (c *compiler) child(parent *Body, block *hcl.Block, given hcl.Attributes, asBlocks bool) {
	name, dynamic := block.Type, block.Type == "dynamic"
	if dynamic {
		name = block.Labels[0]
	}
	nested := parent.shape.Blocks[name]
	if nested == nil && asBlocks && given[name] == nil {
		nested = blocksFor(parent.shape.Attributes[name])
	}
	if nested == nil {
		c.diags = append(c.diags, diag.Error(block.DefRange, "Unsupported block type",
			fmt.Sprintf("Blocks of type %q are not expected here.%s", name, diag.Suggest(name, slices.Collect(maps.Keys(parent.shape.Blocks)))))...)
		return
	}
	var one child
	if dynamic {
		one = c.dynamic(block, nested, asBlocks)
	} else {
		one.body = c.body(block.Body, nested.Block, block.DefRange, asBlocks)
		if nested.Nesting == schema.Map {
			one.label = c.expr(literal(cty.StringVal(block.Labels[0]), block.LabelRanges[0]))
		}
	}
	if one.body != nil {
		siblings := parent.childrenOf(name, nested)
		siblings.blocks = append(siblings.blocks, one)
	}
}

func (c *compiler) dynamic(block *hcl.Block, nested *schema.Nested, asBlocks bool) child {
	content, diags := block.Body.Content(&hcl.BodySchema{
		Attributes: []hcl.AttributeSchema{{Name: "for_each", Required: true}, {Name: "iterator"}, {Name: "labels", Required: nested.Nesting == schema.Map}},
		Blocks:     []hcl.BlockHeaderSchema{{Type: "content"}},
	})
	if len(content.Blocks) != 1 {
		diags = append(diags, diag.Error(block.DefRange, "Invalid dynamic block", "A dynamic block needs exactly one nested block of type \"content\".")...)
	}
	one := child{iterator: block.Labels[0]}
	if a := content.Attributes["iterator"]; a != nil {
		if one.iterator = hcl.ExprAsKeyword(a.Expr); one.iterator == "" {
			diags = append(diags, diag.Error(a.Expr.Range(), "Invalid dynamic iterator name", "The iterator must be a single name, without quotes.")...)
		}
	}
	if c.diags = append(c.diags, diags...); diags.HasErrors() {
		return child{}
	}
	one.forEach = c.expr(content.Attributes["for_each"].Expr)
	first := len(c.refs)
	c.within([]string{one.iterator}, func() {
		one.body = c.body(content.Blocks[0].Body, nested.Block, block.DefRange, asBlocks)
		if nested.Nesting == schema.Map {
			labels, diags := hcl.ExprList(content.Attributes["labels"].Expr)
			if len(labels) != 1 {
				c.diags = append(append(c.diags, diags...), diag.Error(block.DefRange, "Invalid dynamic block labels", "Blocks of this type need exactly one label.")...)
				return
			}
			one.label = c.expr(labels[0])
		}
	})
	one.refs = c.refs[first:]
	return one
}

// IsEmpty reports whether nothing was written in the body.
func (b *Body) IsEmpty() bool {
	return len(b.arguments) == 0 && !slices.ContainsFunc(b.children, func(c children) bool { return len(c.blocks) > 0 })
}

// RangeOf is the nearest place in the source to a path in the body's value.
func (b *Body) RangeOf(path cty.Path) hcl.Range {
	if len(path) == 0 {
		return b.header
	}
	step, _ := path[0].(cty.GetAttrStep)
	for _, a := range b.arguments {
		if a.name == step.Name {
			return a.expr.Range
		}
	}
	siblings := b.find(step.Name)
	if siblings == nil || len(siblings.blocks) == 0 {
		return b.header
	}
	which, rest := 0, path[1:]
	if len(rest) > 0 {
		if step, ok := rest[0].(cty.IndexStep); ok {
			rest = rest[1:]
			if step.Key.Type() == cty.Number && step.Key.IsKnown() {
				position, _ := step.Key.AsBigFloat().Int64()
				which = min(int(position), len(siblings.blocks)-1)
			}
		}
	}
	return siblings.blocks[which].body.RangeOf(rest)
}
