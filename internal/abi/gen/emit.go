package main

import (
	"debug/dwarf"
	"fmt"
	"slices"
	"strings"
)

// prefixes maps the C prefixes of the wanted structs to their Go spelling.
var prefixes = [][2]string{
	{"ib_uverbs_", ""}, {"rdma_ucm_", "UCM"}, {"ib_user_", ""}, {"ib_", ""},
	{"mlx5_ib_uapi_", "MLX5"}, {"mlx5_ib_", "MLX5"}, {"mlx5_", "MLX5"}, {"rxe_", "RXE"}, {"siw_", "SIW"}, {"mminfo", "RXEMapInfo"},
}

var initialisms = strings.Fields(`ah av bf cq cqe cqn db dgid dlid dma dmac ece fd fw gid grh guid hw id ip lid lmc mad mgid mr mtu mw
	odp pd pdn psn qp qpn rd rdma rnr rq sge sgid sl slid sm sq srq srqn uar ud uid va wc wqe wr`)

func camel(c string) string {
	var b strings.Builder
	for word := range strings.FieldsFuncSeq(c, func(r rune) bool { return r == '_' }) {
		if slices.Contains(initialisms, word) {
			b.WriteString(strings.ToUpper(word))
		} else {
			b.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
	}
	return b.String()
}

// typeName returns the Go name of a C struct, or "" for one from outside the RDMA headers.
func typeName(c string) string {
	for _, p := range prefixes {
		if rest, ok := strings.CutPrefix(c, p[0]); ok {
			return p[1] + camel(rest)
		}
	}
	return ""
}

// An emitter collects the bodies of the generated files.
type emitter struct {
	consts, types, layouts strings.Builder
	used, done             map[string]bool
}

func (e *emitter) walk(data *dwarf.Data) error {
	e.done = map[string]bool{}
	for r := data.Reader(); ; {
		entry, err := r.Next()
		if entry == nil {
			return err
		}
		if entry.Tag != dwarf.TagStructType && entry.Tag != dwarf.TagEnumerationType {
			continue
		}
		t, err := data.Type(entry.Offset)
		if err != nil {
			return err
		}
		switch t := t.(type) {
		case *dwarf.EnumType:
			e.enum(t)
		case *dwarf.StructType:
			if e.used[typeName(t.StructName)] {
				e.goType(t, "", "")
			}
		}
	}
}

func (e *emitter) enum(t *dwarf.EnumType) {
	var b strings.Builder
	for _, v := range t.Val {
		if name := strings.TrimPrefix(v.Name, macroPrefix); e.used[name] {
			fmt.Fprintf(&b, "%s = %#x\n", name, v.Val)
		}
	}
	if b.Len() == 0 {
		return
	}
	if t.EnumName != "" {
		fmt.Fprintf(&e.consts, "// %s\n", t.EnumName)
	}
	fmt.Fprintf(&e.consts, "const (\n%s)\n\n", &b)
}

// goType returns the Go spelling of t, declaring it if need be. An anonymous
// struct takes the given name, and cType is how C can refer to it.
func (e *emitter) goType(t dwarf.Type, name, cType string) string {
	switch t := t.(type) {
	case *dwarf.TypedefType:
		if t.Name == "packed_ulong" { // eight bytes aligned to four
			return "[2]uint32"
		}
		return e.goType(t.Type, name, cType)
	case *dwarf.UintType, *dwarf.UcharType, *dwarf.CharType:
		return fmt.Sprint("uint", 8*t.Size())
	case *dwarf.IntType:
		return fmt.Sprint("int", 8*t.Size())
	case *dwarf.ArrayType:
		return fmt.Sprintf("[%d]%s", t.Count, e.goType(t.Type, name, cType))
	case *dwarf.StructType:
		if t.StructName != "" {
			name, cType = typeName(t.StructName), t.Kind+" "+t.StructName
		}
		if name == "" { // socket addresses
			break
		}
		if scalarUnion(t) {
			return e.goType(t.Field[0].Type, name, cType)
		}
		if !e.done[name] {
			e.done[name] = true
			e.declare(t, name, cType)
		}
		return name
	}
	return fmt.Sprintf("[%d]byte", t.Size())
}

// scalarUnion reports whether t is a union that an integer member fills.
func scalarUnion(t *dwarf.StructType) bool {
	_, scalar := t.Field[0].Type.(*dwarf.TypedefType)
	return t.Kind == "union" && scalar && t.Field[0].Type.Size() == t.Size()
}

func (e *emitter) declare(t *dwarf.StructType, name, cType string) {
	var fields, methods, offsets strings.Builder
	var end int64
	pad := func(to int64) {
		if to > end {
			fmt.Fprintf(&fields, "_ [%d]byte\n", to-end)
		}
	}
	for _, f := range t.Field {
		if f.Type.Size() <= 0 {
			continue
		}
		cName, typ := f.Name, f.Type
		if cName == "" { // an anonymous union stands for its first member
			members := typ.(*dwarf.StructType).Field
			first := members[0]
			if _, pointer := first.Type.(*dwarf.PtrType); pointer { // for the kernel's own use
				first = members[1]
			}
			cName, typ = first.Name, first.Type
		}
		field := camel(cName)
		goType := e.goType(typ, name+field, fmt.Sprintf("__typeof__(((%s *)0)->%s)", cType, cName))
		if t.Kind == "union" {
			fmt.Fprintf(&methods, "func (u *%s) %s() *%s { return (*%[3]s)(unsafe.Pointer(u)) }\n\n", name, field, goType)
			continue
		}
		pad(f.ByteOffset)
		end = f.ByteOffset + typ.Size()
		fmt.Fprintf(&fields, "%s %s", field, goType)
		if strings.Contains(typ.String(), "__be") {
			fields.WriteString(" // big-endian")
		}
		fields.WriteString("\n")
		fmt.Fprintf(&offsets, " %s", cName)
	}
	if t.Kind == "union" {
		fmt.Fprintf(&fields, "Data [%d]byte\n", t.Size())
	} else {
		pad(t.Size())
	}
	doc := cType
	if t.StructName == "" {
		doc = "an unnamed " + t.Kind
	}
	fmt.Fprintf(&e.types, "// %s is %s.\ntype %[1]s struct {\n_ structs.HostLayout\n%[3]s}\n\n%s", name, doc, &fields, &methods)
	fmt.Fprintf(&e.layouts, "layoutOf[%s](%q, %q),\n", name, cType, strings.TrimSpace(offsets.String()))
}
