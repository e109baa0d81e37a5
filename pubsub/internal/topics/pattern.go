package topics

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// CheckPattern returns an error that says what is wrong with a pattern, or nil.
func CheckPattern(pattern string) error {
	if strings.ContainsFunc(pattern, unicode.IsSpace) {
		return errors.New("it contains white space (remove it, and pass each pattern as an argument of its own)")
	}
	tokens := strings.Split(pattern, ".")
	for i, token := range tokens {
		switch {
		case token == "":
			return errors.New(`it has an empty token (write tokens with one dot between them, as in "md.eq.*")`)
		case token == ">" && i < len(tokens)-1:
			return errors.New(`">" must be the last token (use "*" for one token in the middle)`)
		case len(token) > 1 && strings.ContainsAny(token, "*>"):
			return fmt.Errorf(`%q mixes a wildcard with other characters (a wildcard is a whole token, as in "md.eq.*")`, token)
		}
	}
	return nil
}

// node is a tree of patterns with one level for each token.
type node struct {
	children map[string]*node // wildcards included
	ends     bool             // a pattern ends here
}

// set adds or removes a pattern, and prunes the branches that lead nowhere.
func (n *node) set(pattern string, on bool) {
	token, rest, more := strings.Cut(pattern, ".")
	child := n.children[token]
	if child == nil {
		if n.children == nil {
			n.children = map[string]*node{}
		}
		child = new(node)
		n.children[token] = child
	}
	if more {
		child.set(rest, on)
	} else {
		child.ends = on
	}
	if !child.ends && len(child.children) == 0 {
		delete(n.children, token)
	}
}

// match reports whether a pattern below n matches the rest of a topic.
func (n *node) match(topic []byte) bool {
	token, rest, more := bytes.Cut(topic, []byte{'.'})
	if len(n.children) == 0 || len(token) == 0 {
		return false
	}
	if n.children[">"] != nil {
		return true
	}
	below := func(child *node) bool {
		return child != nil && (more && child.match(rest) || !more && child.ends)
	}
	// A topic may itself contain "*", and that branch must not be searched twice.
	return below(n.children["*"]) || string(token) != "*" && below(n.children[string(token)])
}
