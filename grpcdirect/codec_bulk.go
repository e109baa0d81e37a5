package grpcdirect

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Most large messages are one bytes field, the bulk, with a few small fields
// around it. Package proto would copy the bulk once to encode it and once to
// decode it, which is half the time of such a call. So the functions in this
// file pass the bulk by reference, and leave every other field to package proto.
// They rest on two rules of the format: fields may come in any order, and to
// decode a message in pieces, merging each, is the same as to decode it whole.

const (
	// minBulk is the size of a message from which a copy costs much more than reflection.
	minBulk = 128 << 10
	// maxBulkDepth is how many levels of nested messages are searched.
	maxBulkDepth = 4
)

// isBulk reports whether a field of that size is nearly all of the total.
func isBulk(size, total int) bool { return size >= total-total/8 }

// mayHoldBulk reports whether a field is a single bytes value or a single message.
func mayHoldBulk(field protoreflect.FieldDescriptor) bool {
	return field != nil && field.Cardinality() != protoreflect.Repeated && !field.IsExtension() &&
		(field.Kind() == protoreflect.BytesKind || field.Kind() == protoreflect.MessageKind)
}

// findBulk returns the fields that lead from m to its bulk, or nil if it has none.
func findBulk(m protoreflect.Message, total, depth int) (path []protoreflect.FieldDescriptor) {
	m.Range(func(field protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		switch {
		case !mayHoldBulk(field):
		case field.Kind() == protoreflect.BytesKind:
			if isBulk(len(v.Bytes()), total) {
				path = []protoreflect.FieldDescriptor{field}
			}
		case depth > 1:
			if rest := findBulk(v.Message(), total, depth-1); rest != nil {
				path = append([]protoreflect.FieldDescriptor{field}, rest...)
			}
		}
		return path == nil
	})
	return path
}

// encodeAroundBulk encodes m so that the bulk comes last, and lends it.
func encodeAroundBulk(m proto.Message, path []protoreflect.FieldDescriptor) (encoded, error) {
	head, bulk, err := appendHead(nil, m.ProtoReflect(), path)
	if err == nil {
		err = proto.CheckInitialized(m)
	}
	b := newBlock(len(head))
	b.data = append(b.data, head...)
	return encoded{b, bulk}, err
}

// appendHead appends all that comes before the bulk: m's other fields, and then
// the start of the field that holds it.
func appendHead(b []byte, m protoreflect.Message, path []protoreflect.FieldDescriptor) (head, bulk []byte, err error) {
	holder := path[0]
	others := m.New() // m itself may be shared, and so must not change
	m.Range(func(field protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		if field.Number() != holder.Number() {
			others.Set(field, v)
		}
		return true
	})
	others.SetUnknown(m.GetUnknown())
	if b, err = (proto.MarshalOptions{AllowPartial: true}).MarshalAppend(b, others.Interface()); err != nil {
		return nil, nil, err
	}
	var inner []byte
	if len(path) == 1 {
		bulk = m.Get(holder).Bytes()
	} else {
		inner, bulk, err = appendHead(nil, m.Get(holder).Message(), path[1:])
	}
	b = protowire.AppendTag(b, holder.Number(), protowire.BytesType)
	return append(protowire.AppendVarint(b, uint64(len(inner)+len(bulk))), inner...), bulk, err
}

// decodeAroundBulk merges data, which is part of b, into m. If a field is nearly
// all of b, then m keeps b in place of a copy.
func decodeAroundBulk(b *block, data []byte, m proto.Message) error {
	if err := mergeAroundBulk(b, data, m.ProtoReflect(), 0); err != nil {
		return err
	}
	return proto.CheckInitialized(m)
}

func mergeAroundBulk(b *block, data []byte, m protoreflect.Message, depth int) error {
	merge := proto.UnmarshalOptions{Merge: true, AllowPartial: true, RecursionLimit: protowire.DefaultRecursionLimit - depth}
	before, number, value, after := cutBulk(data, cap(b.data))
	field := m.Descriptor().Fields().ByNumber(number)
	if depth == maxBulkDepth || !mayHoldBulk(field) {
		return merge.Unmarshal(data, m.Interface())
	}
	if err := merge.Unmarshal(before, m.Interface()); err != nil {
		return err
	}
	if field.Kind() == protoreflect.BytesKind {
		b.kept = true
		m.Set(field, protoreflect.ValueOfBytes(value[:len(value):len(value)]))
	} else if err := mergeAroundBulk(b, value, m.Mutable(field).Message(), depth+1); err != nil {
		return err
	}
	return merge.Unmarshal(after, m.Interface())
}

// cutBulk cuts an encoded message around a field that is nearly all of total.
// If there is none, or the message is malformed before it, the number is 0.
func cutBulk(data []byte, total int) (before []byte, number protowire.Number, value, after []byte) {
	for rest := data; isBulk(len(rest), total); {
		number, kind, n := protowire.ConsumeField(rest)
		if n < 0 {
			break
		}
		if kind == protowire.BytesType && isBulk(n, total) {
			_, _, tag := protowire.ConsumeTag(rest)
			value, _ = protowire.ConsumeBytes(rest[tag:])
			return data[:len(data)-len(rest)], number, value, rest[n:]
		}
		rest = rest[n:]
	}
	return nil, 0, nil, nil
}
