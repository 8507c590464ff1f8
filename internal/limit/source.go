package limit

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/terrace-iac/terrace/internal/diag"
)

// File refuses a file, as JSON if its name ends in .json, that is not safe to parse and evaluate.
func File(src []byte, name string) hcl.Diagnostics {
	if !strings.HasSuffix(name, ".json") {
		return checkNative(hclsyntax.LexConfig, src, name)
	}
	if !plainlyShallow(src) {
		if at, deep := deepJSON(src, name); deep {
			return tooDeep(at)
		}
	}
	if HasHugeExponent(src) {
		if offset, found := HugeExponentInJSON(src); found {
			return outOfRange(ByteRange(src, name, offset))
		}
	}
	return nil
}

// Expression is File for one expression.
func Expression(src []byte, name string) hcl.Diagnostics {
	return checkNative(hclsyntax.LexExpression, src, name)
}

// Template is File for a template.
func Template(src []byte, name string) hcl.Diagnostics {
	return checkNative(hclsyntax.LexTemplate, src, name)
}

func checkNative(lex func([]byte, string, hcl.Pos) (hclsyntax.Tokens, hcl.Diagnostics), src []byte, name string) hcl.Diagnostics {
	if plainlyShallow(src) && !HasHugeExponent(src) {
		return nil
	}
	tokens, _ := lex(src, name, hcl.InitialPos)
	if at, deep := deepTokens(tokens); deep {
		return tooDeep(at)
	}
	for _, token := range tokens {
		if token.Type == hclsyntax.TokenNumberLit && HasHugeExponent(token.Bytes) {
			return outOfRange(token.Range)
		}
	}
	return nil
}

// tooDeep is for source that would overflow the stack of HCL's parser or evaluator, which no recover can catch.
func tooDeep(at hcl.Range) hcl.Diagnostics {
	return diag.Error(at, "Nested too deeply",
		fmt.Sprintf("Blocks, brackets and operators may nest %d deep. Split the value into several locals.", Nesting))
}

func outOfRange(at hcl.Range) hcl.Diagnostics {
	return diag.Error(at, "Number out of range",
		fmt.Sprintf("An exponent may have at most %d digits, and a number %d. If this is text, put it in quotes.", maxExponentDigits, Digits))
}

// plainlyShallow spares ordinary files a scan that costs as much as parsing. Brackets in strings can
// fool its depth, so it also counts the bytes of each top-level block that could open a level,
// against a number that the stack holds easily.
func plainlyShallow(src []byte) bool {
	depth, levels := 0, 0
	for i, c := range src {
		switch c {
		case '(', '[', '{':
			depth, levels = depth+1, levels+1
		case ')', ']', '}':
			depth = max(depth-1, 0)
		case '!', '-', '?', '+', '*', '/', '%', '&', '|', '<', '>', '=', '\\':
			levels++
		case '\n', '\r':
			if depth == 0 && i > 0 && src[i-1] == '}' {
				levels = 0
			}
		}
		if depth > Nesting || levels > 30*Nesting {
			return false
		}
	}
	return true
}

// deepTokens finds the first token past Nesting. An operator or index adds a level until its item ends.
func deepTokens(tokens hclsyntax.Tokens) (hcl.Range, bool) {
	type bracket struct {
		depth int
		lines bool // a newline ends an item
	}
	indexable := []hclsyntax.TokenType{hclsyntax.TokenCBrack, hclsyntax.TokenIdent, hclsyntax.TokenNumberLit}
	open, depth := []bracket{{lines: true}}, 0
	for i, token := range tokens {
		inner := &open[len(open)-1]
		switch token.Type {
		case hclsyntax.TokenOParen, hclsyntax.TokenOBrack, hclsyntax.TokenOBrace, hclsyntax.TokenTemplateInterp, hclsyntax.TokenOQuote, hclsyntax.TokenOHeredoc:
			if token.Type == hclsyntax.TokenOBrack && i > 0 && slices.Contains(indexable, tokens[i-1].Type) {
				depth++
			}
			depth++
			open = append(open, bracket{depth, token.Type == hclsyntax.TokenOBrace})
		case hclsyntax.TokenTemplateControl:
			depth = max(depth+directiveLevels(tokens[i+1]), inner.depth) + 1
			open = append(open, bracket{depth: depth})
		case hclsyntax.TokenCParen, hclsyntax.TokenCBrack, hclsyntax.TokenCBrace, hclsyntax.TokenTemplateSeqEnd, hclsyntax.TokenCQuote, hclsyntax.TokenCHeredoc:
			if len(open) > 1 {
				depth, open = inner.depth-1, open[:len(open)-1]
			}
		case hclsyntax.TokenIdent:
			inner.lines = inner.lines && string(token.Bytes) != "for"
		case hclsyntax.TokenComma:
			depth = inner.depth
		case hclsyntax.TokenNewline, hclsyntax.TokenComment:
			if inner.lines && bytes.HasSuffix(token.Bytes, []byte("\n")) {
				depth = inner.depth
			}
		case hclsyntax.TokenBang, hclsyntax.TokenMinus, hclsyntax.TokenQuestion, hclsyntax.TokenPlus, hclsyntax.TokenStar,
			hclsyntax.TokenSlash, hclsyntax.TokenPercent, hclsyntax.TokenAnd, hclsyntax.TokenOr, hclsyntax.TokenEqualOp, hclsyntax.TokenNotEqual,
			hclsyntax.TokenLessThan, hclsyntax.TokenLessThanEq, hclsyntax.TokenGreaterThan, hclsyntax.TokenGreaterThanEq:
			depth++
		}
		if depth > Nesting {
			return token.Range, true
		}
	}
	return hcl.Range{}, false
}

func directiveLevels(keyword hclsyntax.Token) int {
	switch string(keyword.Bytes) {
	case "if", "for":
		return 1
	case "endif", "endfor":
		return -1
	}
	return 0
}

// deepJSON finds the first bracket or template past Nesting. Bad syntax is left to the parser.
func deepJSON(src []byte, name string) (hcl.Range, bool) {
	decoder := json.NewDecoder(bytes.NewReader(src))
	decoder.UseNumber()
	for depth := 0; ; {
		token, err := decoder.Token()
		deep := false
		switch token := token.(type) {
		case json.Delim:
			if token == '[' || token == '{' {
				depth++
			} else {
				depth--
			}
			deep = depth > Nesting
		case string:
			if !plainlyShallow([]byte(token)) {
				tokens, _ := hclsyntax.LexTemplate([]byte(token), name, hcl.InitialPos)
				_, deep = deepTokens(tokens)
			}
		}
		if deep {
			return ByteRange(src, name, int(decoder.InputOffset())-1), true
		}
		if err != nil {
			// HCL's parser goes on after bad syntax, so the rest must be shallow too.
			rest := int(decoder.InputOffset())
			return ByteRange(src, name, rest), !plainlyShallow(bytes.Map(onlyBrackets, src[rest:]))
		}
	}
}

func onlyBrackets(r rune) rune {
	if r == '[' || r == ']' || r == '{' || r == '}' {
		return r
	}
	return -1
}

// ByteRange is the place of one byte.
func ByteRange(src []byte, name string, offset int) hcl.Range {
	before := src[:offset]
	start := hcl.Pos{Byte: offset, Line: 1 + bytes.Count(before, []byte("\n")), Column: offset - bytes.LastIndexByte(before, '\n')}
	end := hcl.Pos{Byte: min(offset+1, len(src)), Line: start.Line, Column: start.Column + 1}
	return hcl.Range{Filename: name, Start: start, End: end}
}
