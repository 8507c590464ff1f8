package enabled

import (
	"bytes"
	"cmp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/terrace-iac/terrace/internal/edit"
	"github.com/terrace-iac/terrace/internal/syntax"
)

// convert adds the block's own edits to those of its file.
func (c *candidate) convert(edits []edit.Edit) []edit.Edit {
	count, newline := c.block.Body.Attributes["count"].SrcRange, c.file.Newline()
	condition, edits := c.condition(edits)
	outer := c.file.indent(c.block.TypeRange)
	step := cmp.Or(strings.TrimPrefix(c.file.indent(count), outer), "  ")
	setting := newline + outer + step + step + "enabled = " + condition

	i := slices.IndexFunc(c.block.Body.Blocks, func(b *hclsyntax.Block) bool { return b.Type == "lifecycle" })
	if i < 0 {
		edits = append(edits, edit.Edit{Start: count.Start.Byte, End: count.End.Byte, Text: "lifecycle {" + setting + newline + outer + step + "}"})
		return append(edits, c.file.unfold(c.block, step)...)
	}
	lifecycle := c.block.Body.Blocks[i]
	at := lifecycle.OpenBraceRange.End.Byte
	if !isOneLine(lifecycle) {
		at = c.file.lineEnd(at)
	}
	edits = append(edits, c.file.remove(count), edit.Edit{Start: at, End: at, Text: setting})
	return append(edits, c.file.unfold(lifecycle, step)...)
}

// condition returns the text for enabled. The edits that lie within it are made, and taken out.
func (c *candidate) condition(edits []edit.Edit) (string, []edit.Edit) {
	expr, negated := syntax.Switch(c.block.Body.Attributes["count"].Expr)
	at := expr.Range()
	within := func(e edit.Edit) bool { return at.ContainsOffset(e.Start) }
	text := string(at.SliceBytes(c.file.Text))
	slices.SortStableFunc(edits, func(a, b edit.Edit) int { return cmp.Compare(a.Start, b.Start) })
	for _, e := range slices.Backward(edits) {
		if within(e) {
			text = text[:e.Start-at.Start.Byte] + e.Text + text[e.End-at.Start.Byte:]
		}
	}
	// Outside the count's own brackets, a line break would end an operation.
	_, isOperation := expr.(*hclsyntax.BinaryOpExpr)
	if isOperation && (negated || strings.Contains(text, "\n")) {
		text = "(" + text + ")"
	}
	if negated {
		text = "!" + text
	}
	return text, slices.DeleteFunc(edits, within)
}

func isOneLine(b *hclsyntax.Block) bool {
	return b.OpenBraceRange.End.Line == b.CloseBraceRange.End.Line
}

// unfold gives a block that is written on one line room for more.
func (f *file) unfold(b *hclsyntax.Block, step string) []edit.Edit {
	if !isOneLine(b) {
		return nil
	}
	open, end, margin := b.OpenBraceRange.End.Byte, b.CloseBraceRange.Start.Byte, f.Newline()+f.indent(b.TypeRange)
	inside := string(f.Text[open:end])
	closing := edit.Edit{Start: open + len(strings.TrimRight(inside, " \t")), End: end, Text: margin}
	if closing.Start == open {
		return []edit.Edit{closing}
	}
	return []edit.Edit{{Start: open, End: end - len(strings.TrimLeft(inside, " \t")), Text: margin + step}, closing}
}

// remove deletes an argument, and its line unless a comment shares it.
func (f *file) remove(at hcl.Range) edit.Edit {
	start, end := f.lineStart(at.Start.Byte), f.lineEnd(at.End.Byte)
	after := bytes.TrimLeft(f.Text[at.End.Byte:end], " \t")
	if len(after) > 0 || start+len(f.indent(at)) != at.Start.Byte {
		return edit.Edit{Start: at.Start.Byte, End: end - len(after)}
	}
	return edit.Edit{Start: start, End: end + bytes.IndexByte(f.Text[end:], '\n') + 1}
}

func (f *file) lineStart(offset int) int { return bytes.LastIndexByte(f.Text[:offset], '\n') + 1 }

// lineEnd is for a place inside a block of several lines.
func (f *file) lineEnd(offset int) int { return offset + bytes.IndexAny(f.Text[offset:], "\r\n") }

func (f *file) indent(at hcl.Range) string {
	line := f.Text[f.lineStart(at.Start.Byte):at.Start.Byte]
	return string(line[:len(line)-len(bytes.TrimLeft(line, " \t"))])
}
