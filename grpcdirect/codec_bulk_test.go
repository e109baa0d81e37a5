package grpcdirect

import (
	"bytes"
	"slices"
	"testing"

	binarylog "google.golang.org/grpc/binarylog/grpc_binarylog_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// bulkyMessages holds the bulk alone, in a nested message, in a oneof, and beside required fields.
func bulkyMessages(bulk []byte) []proto.Message {
	nested := &pb.SimpleResponse{Payload: &pb.Payload{Type: 1, Body: bulk}, Username: "after"}
	nested.Payload.ProtoReflect().SetUnknown([]byte{15 << 3, 1})
	return []proto.Message{
		wrapperspb.Bytes(bulk),
		nested,
		&binarylog.GrpcLogEntry{CallId: 1, Payload: &binarylog.GrpcLogEntry_Message{Message: &binarylog.Message{Length: 2, Data: bulk}}, Peer: &binarylog.Address{}},
		&descriptorpb.UninterpretedOption{Name: []*descriptorpb.UninterpretedOption_NamePart{{NamePart: new(""), IsExtension: new(false)}}, StringValue: bulk},
	}
}

func TestBulkIsNotCopied(t *testing.T) {
	c, bulk := registeredCodec(""), bytes.Repeat([]byte("bulk"), minBulk/4)
	for _, m := range bulkyMessages(bulk) {
		e, err := c.marshal(m, maxMessage, true)
		if err != nil || len(e.lent) != len(bulk) || &e.lent[0] != &bulk[0] || e.size() != proto.Size(m) {
			t.Fatalf("%T: %d bytes lent of %d: %v", m, len(e.lent), proto.Size(m), err)
		}
		if _, err := c.marshal(m, e.size()-1, true); err == nil {
			t.Errorf("%T: the bulk does not count against the limit", m)
		}
		if e, err := c.marshal(m, maxMessage, false); err != nil || e.lent != nil {
			t.Errorf("%T: %d bytes lent unasked: %v", m, len(e.lent), err)
		}
		data := slices.Concat(e.data, e.lent)
		for _, spare := range []int{0, len(data) / 2} { // a message must not keep much more memory than it uses
			b, got := &block{data: append(make([]byte, 0, len(data)+spare), data...)}, m.ProtoReflect().New().Interface()
			if err := c.unmarshal(b, b.data, got); err != nil || !proto.Equal(got, m) || b.kept != (spare == 0) {
				t.Errorf("%T with %d bytes to spare: equal %v, kept %v: %v", m, spare, proto.Equal(got, m), b.kept, err)
			}
			if clear(b.data); proto.Equal(got, m) == b.kept {
				t.Errorf("%T: kept is wrongly %v", m, b.kept)
			}
		}
	}
}

// FuzzBulk compares both directions with package proto, for generated and for dynamic messages.
func FuzzBulk(f *testing.F) {
	kinds := bulkyMessages(bytes.Repeat([]byte("bulk"), 100))
	for _, m := range kinds {
		data, err := proto.Marshal(m)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data)
		f.Add(data[:len(data)-1])
		for _, field := range [][]byte{{1<<3 | 2, 0}, {2<<3 | 2, 0}, {2<<3 | 2, 1, 0xff}, {6<<3 | 2, 0}, {7<<3 | 2, 1, 'x'}, {1<<3 | 4}} {
			f.Add(slices.Concat(field, data))
			f.Add(slices.Concat(data, field))
		}
	}
	for _, m := range kinds {
		kinds = append(kinds, dynamicpb.NewMessage(m.ProtoReflect().Descriptor()))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, kind := range kinds {
			empty := func() proto.Message { return kind.ProtoReflect().New().Interface() }
			want, got := empty(), empty()
			wantErr := proto.Unmarshal(data, want)
			err := decodeAroundBulk(&block{data: slices.Clip(data)}, data, got)
			if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(got, want) {
				t.Fatalf("%T: decoded %v, %v; want %v, %v", kind, got, err, want, wantErr)
			}
			if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(data, want) != nil {
				continue
			}
			if path := findBulk(want.ProtoReflect(), len(data), maxBulkDepth); path != nil {
				e, err := encodeAroundBulk(want, path)
				if (err == nil) != (proto.CheckInitialized(want) == nil) || err == nil && (proto.Unmarshal(slices.Concat(e.data, e.lent), got) != nil || !proto.Equal(got, want)) {
					t.Fatalf("%T: encoded %v as %x and %x: %v", kind, want, e.data, e.lent, err)
				}
			}
		}
	})
}
