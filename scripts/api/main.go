// Api prints the exported API of the packages that users can import, one fact per line, so that a
// diff shows what a change adds or breaks. scripts/test feeds it the output of
//
//	go list -export -deps -json=ImportPath,Name,Export,DepOnly ./...
package main

import (
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"slices"
	"strings"
)

const module = "github.com/ringlane/ringlane/"

func main() {
	log.SetFlags(0)
	exports := map[string]string{}
	var public []string
	for list := json.NewDecoder(os.Stdin); list.More(); {
		var p struct {
			ImportPath, Name, Export string
			DepOnly                  bool
		}
		if err := list.Decode(&p); err != nil {
			log.Fatal(err)
		}
		exports[p.ImportPath] = p.Export
		elements := strings.Split(p.ImportPath, "/")
		if !p.DepOnly && p.Export != "" && p.Name != "main" && !slices.Contains(elements, "internal") && !slices.Contains(elements, "examples") {
			public = append(public, p.ImportPath)
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	slices.Sort(public)
	for _, path := range public {
		pkg, err := compiled.Import(path)
		if err != nil {
			log.Fatal(err)
		}
		for _, fact := range facts(pkg) {
			fmt.Printf("%s: %s\n", strings.TrimPrefix(path, module), fact)
		}
	}
}

type listing struct {
	pkg   *types.Package
	facts []string
}

func facts(pkg *types.Package) []string {
	l := &listing{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch obj := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			l.add("const %s %s = %s", name, l.text(obj.Type()), obj.Val().ExactString())
		case *types.Var:
			l.add("var %s %s", name, l.text(obj.Type()))
		case *types.Func:
			l.add("func %s%s", name, l.signature(obj))
		case *types.TypeName:
			l.addType(obj)
		}
	}
	slices.Sort(l.facts)
	return l.facts
}

func (l *listing) add(format string, args ...any) {
	l.facts = append(l.facts, fmt.Sprintf(format, args...))
}

func (l *listing) text(t types.Type) string {
	return types.TypeString(t, func(p *types.Package) string {
		if p == l.pkg {
			return ""
		}
		return p.Name()
	})
}

// signature leaves out the names of parameters, which callers do not depend on.
func (l *listing) signature(f *types.Func) string {
	sig := f.Signature()
	if sig.TypeParams() == nil {
		sig = types.NewSignatureType(nil, nil, nil, unnamed(sig.Params()), unnamed(sig.Results()), sig.Variadic())
	}
	return strings.TrimPrefix(l.text(sig), "func")
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	var vars []*types.Var
	for v := range tuple.Variables() {
		vars = append(vars, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(vars...)
}

// addType looks through an alias, since the fields and methods behind it are API too.
func (l *listing) addType(obj *types.TypeName) {
	name, t := obj.Name(), types.Unalias(obj.Type())
	switch under := t.Underlying().(type) {
	case *types.Struct:
		kind := "struct"
		if types.Comparable(t) {
			kind += " (comparable)"
		}
		l.add("type %s %s", name, kind)
		l.addFields(name, under)
	case *types.Interface:
		l.add("type %s interface of %d methods", name, under.NumMethods()) // another breaks implementations
	default:
		l.add("type %s %s", name, l.text(under))
	}
	byValue, all := types.NewMethodSet(t), types.NewMethodSet(types.NewPointer(t))
	if types.IsInterface(t) {
		all = byValue
	}
	for selection := range all.Methods() {
		if m := selection.Obj().(*types.Func); m.Exported() {
			receiver := name
			if byValue.Lookup(m.Pkg(), m.Name()) == nil {
				receiver = "*" + name
			}
			l.add("method (%s) %s%s", receiver, m.Name(), l.signature(m))
		}
	}
}

func (l *listing) addFields(name string, s *types.Struct) {
	for field := range s.Fields() {
		if field.Exported() {
			l.add("field %s.%s %s", name, field.Name(), l.text(field.Type()))
		} else if inner, ok := field.Type().Underlying().(*types.Struct); ok && field.Embedded() {
			l.addFields(name, inner)
		}
	}
}
