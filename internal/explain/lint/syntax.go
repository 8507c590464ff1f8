package lint

import (
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
)

// Directive silences the rules named after it in a comment, on that line or the next.
const Directive = "terrace:ignore"

// comments holds a file's comments by each line that they cover.
type comments map[int]comment

type comment struct {
	text  string
	alone bool // no code comes before it on its line
}

func (l *linter) commentsIn(name string) comments {
	if found, ok := l.comments[name]; ok || l.body(name) == nil {
		return found
	}
	found, codeLine := comments{}, 0
	tokens, _ := hclsyntax.LexConfig(l.files[name].Bytes, name, hcl.InitialPos)
	for _, token := range tokens {
		first := token.Range.Start.Line
		if token.Type != hclsyntax.TokenComment {
			codeLine = first
			continue
		}
		text := strings.TrimSpace(string(token.Bytes))
		for line := first; line <= first+strings.Count(text, "\n"); line++ {
			found[line] = comment{found[line].text + " " + text, codeLine != first}
		}
	}
	l.comments[name] = found
	return found
}

// about lists the comments on some lines, and those that stand right above them.
func (c comments) about(first, last int) []string {
	for c[first-1].alone {
		first--
	}
	var texts []string
	for line := first; line <= last; line++ {
		if text := c[line].text; text != "" {
			texts = append(texts, text)
		}
	}
	return texts
}

func (l *linter) silenced(rule Rule, at hcl.Range) bool {
	return slices.ContainsFunc(l.commentsIn(at.Filename).about(at.Start.Line, at.Start.Line), func(text string) bool {
		_, names, _ := strings.Cut(text, Directive)
		return slices.Contains(strings.FieldsFunc(names, func(r rune) bool { return r != '-' && !unicode.IsLetter(r) }), rule.Name)
	})
}

// explained reports whether a comment, other than a bare directive, goes with the range.
func (l *linter) explained(at hcl.Range) bool {
	return slices.ContainsFunc(l.commentsIn(at.Filename).about(at.Start.Line, at.End.Line), func(text string) bool {
		words, _, _ := strings.Cut(text, Directive)
		return strings.ContainsFunc(words, func(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) })
	})
}

// mentioned reports whether a comment in or above the block that holds a reference names what it does.
func (l *linter) mentioned(reference hcl.Range) bool {
	block := l.blockAt(reference).Range()
	return slices.ContainsFunc(l.commentsIn(block.Filename).about(block.Start.Line, block.End.Line), func(text string) bool {
		return slices.ContainsFunc(strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("#/*,;:()`'", r) }),
			func(word string) bool { return strings.TrimSuffix(word, ".") == l.text(reference) })
	})
}

// body is a file's syntax, or nil if it is JSON.
func (l *linter) body(name string) *hclsyntax.Body {
	if file := l.files[name]; file != nil {
		body, _ := file.Body.(*hclsyntax.Body)
		return body
	}
	return nil
}

// blockAt is the top-level block that holds a range, or nil.
func (l *linter) blockAt(at hcl.Range) *hclsyntax.Block {
	body := l.body(at.Filename)
	if body == nil {
		return nil
	}
	i := sort.Search(len(body.Blocks), func(i int) bool { return body.Blocks[i].Range().End.Byte > at.Start.Byte })
	if i == len(body.Blocks) || !body.Blocks[i].Range().Overlaps(at) {
		return nil
	}
	return body.Blocks[i]
}

func (l *linter) text(at hcl.Range) string { return string(at.SliceBytes(l.files[at.Filename].Bytes)) }

// list joins names, and counts those past the first few.
func list(names []string) string {
	const most = 5
	if len(names) > most {
		return strings.Join(names[:most], ", ") + " and " + strconv.Itoa(len(names)-most) + " more"
	}
	return strings.Join(names, ", ")
}
