package lint

import (
	"bytes"
	"os"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"

	"github.com/terrace-iac/terrace/internal/edit"
)

// cut takes a run of bytes out of a file.
type cut struct{ start, end int }

// removeItems takes items out of a list, or the whole attribute if none would be left.
func removeItems(src []byte, attribute *hclsyntax.Attribute, goes func(hcl.Expression) bool) []cut {
	items, _ := hcl.ExprList(attribute.Expr)
	lastKept := -1
	for i, item := range items {
		if !goes(item) {
			lastKept = i
		}
	}
	if lastKept < 0 {
		return []cut{withBlankLine(src, wholeLines(src, cut{attribute.SrcRange.Start.Byte, attribute.SrcRange.End.Byte}))}
	}
	var edits []cut
	for i, item := range items {
		if !goes(item) {
			continue
		}
		e := cut{item.Range().Start.Byte, item.Range().End.Byte}
		if i > lastKept && items[i-1].Range().End.Line == item.Range().Start.Line {
			edits = append(edits, cut{items[i-1].Range().End.Byte, e.end})
			continue
		}
		if e.end = commaAfter(src, e.end, attribute.SrcRange.End.Byte); e.end < 0 {
			return nil
		}
		edits = append(edits, wholeLines(src, e))
	}
	return edits
}

// commaAfter is where the comma after an item ends, if it has one; or -1 if a comment may hide it.
func commaAfter(src []byte, from, listEnd int) int {
	tokens, _ := hclsyntax.LexExpression(src[from:listEnd], "", hcl.InitialPos)
	next := slices.IndexFunc(tokens, func(t hclsyntax.Token) bool {
		return t.Type != hclsyntax.TokenComment && t.Type != hclsyntax.TokenNewline
	})
	switch {
	case tokens[next].Type != hclsyntax.TokenComma:
		return from
	case next > 0:
		return -1
	default:
		return len(src) - len(bytes.TrimLeft(src[from+tokens[0].Range.End.Byte:], " \t"))
	}
}

// wholeLines widens an edit to its lines if it leaves nothing on them but a comment about what goes.
func wholeLines(src []byte, e cut) cut {
	start := bytes.LastIndexByte(src[:e.start], '\n') + 1
	rest, _, ended := bytes.Cut(src[e.end:], []byte("\n"))
	after := bytes.TrimSpace(rest)
	if ended && len(bytes.TrimSpace(src[start:e.start])) == 0 && (len(after) == 0 || after[0] == '#' || bytes.HasPrefix(after, []byte("//"))) {
		return cut{start, e.end + len(rest) + 1}
	}
	return e
}

// withBlankLine widens an edit of whole lines to the blank line above, if that would then separate nothing.
func withBlankLine(src []byte, e cut) cut {
	before, atLineStart := bytes.CutSuffix(src[:e.start], []byte("\n"))
	above := bytes.LastIndexByte(before, '\n') + 1
	below, _, _ := bytes.Cut(src[e.end:], []byte("\n"))
	if below = bytes.TrimSpace(below); atLineStart && len(bytes.TrimSpace(before[above:])) == 0 && (len(below) == 0 || below[0] == '}') {
		e.start = above
	}
	return e
}

// Fix rewrites the files of the findings that are fixable. path gives a file's place on disk.
// Findings in a linked file cease to be fixable, since other modules may need what this one does not.
func Fix(findings []Finding, parsed map[string]*hcl.File, path func(name string) string) error {
	edits := map[string][]cut{}
	for i, f := range findings {
		if info, err := os.Lstat(path(f.At.Filename)); err == nil && !info.Mode().IsRegular() {
			findings[i].fix = nil
		} else if f.Fixable() {
			edits[f.At.Filename] = append(edits[f.At.Filename], f.fix...)
		}
	}
	for name, list := range edits {
		file := edit.File{Path: path(name), Text: parsed[name].Bytes}
		if err := file.Write([]edit.Edit{{End: len(file.Text), Text: string(applied(file.Text, list))}}); err != nil {
			return err
		}
	}
	return nil
}

// applied makes the edits, which may overlap. A file that was in the canonical layout stays so.
func applied(src []byte, edits []cut) []byte {
	slices.SortFunc(edits, func(a, b cut) int { return a.start - b.start })
	var out []byte
	done := 0
	for _, e := range edits {
		out, done = append(out, src[done:max(done, e.start)]...), max(done, e.end)
	}
	if out = append(out, src[done:]...); bytes.Equal(hclwrite.Format(src), src) {
		return hclwrite.Format(out)
	}
	return out
}
