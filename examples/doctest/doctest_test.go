//go:build linux && !race

package doctest

import (
	"cmp"
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	_ "github.com/ringlane/ringlane/verbs/libibverbs" // the docs import it, so go.mod must keep it
)

const module = "github.com/ringlane/ringlane"

// A snippet is one fenced block of Go.
type snippet struct {
	file    string
	line    int // of the fence
	prelude string
	code    string
}

var fence = regexp.MustCompile("(?ms)^(?:[ \t]*<!-- go:([^\n]*)-->\n+)?[ \t]*```go(?:lang)?[ \t]*\n(.*?)^[ \t]*```")

func snippets(file, markdown string) (found []snippet) {
	for _, m := range fence.FindAllStringSubmatchIndex(markdown, -1) {
		s := snippet{file: file, line: strings.Count(markdown[:m[4]], "\n"), code: markdown[m[4]:m[5]]}
		if m[2] >= 0 {
			s.prelude = markdown[m[2]:m[3]]
		}
		found = append(found, s)
	}
	return found
}

// A checker holds what snippets can import.
type checker struct {
	fset     *token.FileSet
	paths    map[string]string // by package name
	importer types.Importer
}

func goList(args ...string) (string, error) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Stderr = "..", os.Stderr
	out, err := cmd.Output()
	return strings.TrimSpace(string(out)), err
}

// newChecker resolves a package's name to one of ours, or else to the standard library, or else to
// what the examples import. Among equals the shortest path wins.
func newChecker(t *testing.T) *checker {
	list, err := goList("-e", "-deps", "-test", "-f", "{{.ImportPath}}:{{.Name}}", "std", "./...", module+"/...")
	if err != nil {
		t.Fatal(err)
	}
	rank := func(line string) int {
		first, _, _ := strings.Cut(line, "/")
		switch {
		case strings.HasPrefix(line, module):
			return 0
		case !strings.Contains(first, "."):
			return 1
		}
		return 2
	}
	lines := strings.Split(list, "\n")
	slices.SortStableFunc(lines, func(a, b string) int { return cmp.Or(rank(a)-rank(b), len(a)-len(b)) })
	c := &checker{fset: token.NewFileSet(), paths: map[string]string{}}
	for _, line := range lines {
		path, name, _ := strings.Cut(line, ":")
		private := strings.Contains(path, "internal") && !strings.HasPrefix(path, module+"/internal/testing/")
		if c.paths[name] == "" && !private && !strings.Contains(path, " ") {
			c.paths[name] = path
		}
	}
	c.importer = importer.ForCompiler(c.fset, "gc", func(path string) (io.ReadCloser, error) {
		export, err := goList("-export", "-f", "{{.Export}}", path)
		if err != nil {
			return nil, err
		}
		return os.Open(export)
	})
	return c
}

// parse takes as many of the snippet's lines for declarations as it can. The rest become the body
// of a function named _. A file that is not whole may use what its second file, the prelude, declares.
func (c *checker) parse(s snippet) (files []*ast.File, whole bool, err error) {
	at := func(offset int) string { return fmt.Sprintf("\n//line %s:%d\n", s.file, s.line+offset) }
	if whole = regexp.MustCompile(`(?m)^package \w+`).MatchString(s.code); whole {
		file, err := parser.ParseFile(c.fset, "", at(1)+s.code, 0)
		return []*ast.File{file}, true, err
	}
	prelude, err := parser.ParseFile(c.fset, "", "package p"+at(-1)+s.prelude, 0)
	if err != nil {
		return nil, false, err
	}
	lines := strings.SplitAfter(s.code, "\n")
	for n := len(lines); n >= 0; n-- {
		declarations := "package p" + at(1) + strings.Join(lines[:n], "")
		if _, err := parser.ParseFile(c.fset, "", declarations, 0); err == nil {
			file, err := parser.ParseFile(c.fset, "", declarations+"func _() {"+at(1+n)+strings.Join(lines[n:], "")+"}", 0)
			if err == nil {
				// The prelude's imports serve the snippet too.
				for _, d := range prelude.Decls {
					if d, ok := d.(*ast.GenDecl); ok && d.Tok == token.IMPORT {
						file.Decls = slices.Insert(file.Decls, 0, ast.Decl(d))
					}
				}
			}
			return []*ast.File{file, prelude}, false, err
		}
	}
	panic("an empty list of declarations parses")
}

// forgiven matches what is no mistake in a fragment.
var forgiven = regexp.MustCompile(`declared and not used|imported (as \w+ )?and not used|missing function body`)

// check returns the mistakes in a snippet.
func (c *checker) check(s snippet) error {
	files, whole, err := c.parse(s)
	if err != nil {
		return err
	}
	var mistakes []error
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if e, _ := errors.AsType[types.Error](err); whole || !forgiven.MatchString(e.Msg) && !isOuterReturn(files[0], e) {
			mistakes = append(mistakes, err)
		}
	}}
	info := &types.Info{Uses: map[*ast.Ident]types.Object{}}
	_, _ = config.Check("p", c.fset, files, info) // reports through config.Error
	if !whole {
		for _, file := range files {
			c.addImports(file, info)
		}
		mistakes = nil
		_, _ = config.Check("p", c.fset, files, nil)
	}
	return errors.Join(mistakes...)
}

// isOuterReturn reports whether the error is about the results of the function that was put around
// the snippet's statements, which may return anything.
func isOuterReturn(file *ast.File, e types.Error) bool {
	body := file.Decls[len(file.Decls)-1]
	outer := strings.HasPrefix(e.Msg, "too many return values") && e.Pos > body.Pos()
	for node := range ast.Preorder(body) {
		if f, ok := node.(*ast.FuncLit); ok && f.Pos() < e.Pos && e.Pos < f.End() {
			return false
		}
	}
	return outer
}

// addImports imports a package for each x in x.Y that nothing declares.
func (c *checker) addImports(file *ast.File, info *types.Info) {
	imports := &ast.GenDecl{Tok: token.IMPORT}
	declared := map[string]bool{}
	for name, object := range info.Uses {
		if _, ok := object.(*types.PkgName); ok && file.FileStart <= name.Pos() && name.Pos() <= file.FileEnd {
			declared[name.Name] = true
		}
	}
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			if x, ok := selector.X.(*ast.Ident); ok && info.Uses[x] == nil && !declared[x.Name] && c.paths[x.Name] != "" {
				declared[x.Name] = true
				path := &ast.BasicLit{ValuePos: x.Pos(), Kind: token.STRING, Value: strconv.Quote(c.paths[x.Name])}
				imports.Specs = append(imports.Specs, &ast.ImportSpec{Path: path})
			}
		}
	}
	if len(imports.Specs) > 0 {
		file.Decls = slices.Insert(file.Decls, 0, ast.Decl(imports))
	}
}

func TestSnippets(t *testing.T) {
	c := newChecker(t)
	t.Run("mistakes are found", func(t *testing.T) {
		for code, want := range map[string]string{
			`l, err := transport.Listen("tcp")`:            "page.md:3: not enough arguments",
			"c.Close()\nc.NoSuchMethod()":                  "page.md:4: c.NoSuchMethod undefined",
			"return nil, missing":                          "undefined: missing",
			"go func() { return 1 }()":                     "too many return values",
			"f(...)":                                       "expected operand",
			"package main\nfunc main() { fmt.Println(1) }": "undefined: fmt",
		} {
			err := c.check(snippets("page.md", "<!-- go: var c *transport.Conn -->\n```go\n"+code+"\n```\n")[0])
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%q gave %v, want %q", code, err, want)
			}
		}
	})

	pages, _ := filepath.Glob("../../docs/*.md")
	count := 0
	for _, page := range append(pages, "../../README.md", "../README.md") {
		markdown, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, s := range snippets(strings.TrimPrefix(page, "../../"), string(markdown)) {
			count++
			t.Run(fmt.Sprintf("%s:%d", filepath.Base(page), s.line), func(t *testing.T) {
				if err := c.check(s); err != nil {
					t.Errorf("\n%v", err)
				}
			})
		}
	}
	if count < 10 {
		t.Errorf("found only %d snippets", count)
	}
}
