package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"strings"
	"testing"
)

func TestFacts(t *testing.T) {
	const source = `package p
const Limit = 3
var Err error
type inner struct{ Promoted int; hidden []byte }
type T struct{ inner }
type Alias = inner
type I interface{ M() }
func (*T) Read(b []byte) (n int, err error)
func (T) private()
func New(names ...string) *T`
	const want = `const Limit untyped int = 3
field Alias.Promoted int
field T.Promoted int
func New(...string) *T
method (*T) Read([]byte) (int, error)
method (I) M()
type Alias struct
type I interface of 1 methods
type T struct
var Err error`
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "p.go", source, 0)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := (&types.Config{IgnoreFuncBodies: true}).Check("p", files, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	if got := strings.Join(facts(pkg), "\n"); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
