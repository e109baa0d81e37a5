package grpcdirect

import (
	"bytes"
	"math"
	"reflect"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// maxMessage bounds every limit on message size.
const maxMessage = math.MaxInt32 - 64

// A codec is one of grpc-go's two kinds of codec, or none.
type codec struct {
	v1 encoding.Codec
	v2 encoding.CodecV2
	// stock says that v2 is grpc-go's own protobuf codec. It only wraps package
	// proto, which is then called with our buffers, to save a copy and five allocations.
	stock bool
}

func (c *codec) exists() bool { return c.v1 != nil || c.v2 != nil }

// registeredCodec returns the codec that grpc-go would use for a content subtype.
func registeredCodec(subtype string) codec {
	if subtype == "" {
		subtype = protocodec.Name
	}
	if v1 := encoding.GetCodec(subtype); v1 != nil {
		return codec{v1: v1}
	}
	v2 := encoding.GetCodecV2(subtype)
	t := reflect.TypeOf(v2)
	return codec{v2: v2, stock: t != nil && t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto"}
}

// An encoded message is the bytes of its block, and then those of lent.
type encoded struct {
	*block
	lent []byte // a bulk field, which is still the program's memory
}

func (e encoded) size() int { return len(e.data) + len(e.lent) }

// marshal encodes a message of up to limit bytes. If mayLend is set, the result
// may refer to m. Its errors are statuses.
func (c *codec) marshal(m any, limit int, mayLend bool) (e encoded, err error) {
	if message, ok := m.(proto.Message); ok && c.stock {
		e, err = encodeProto(message, mayLend)
	} else {
		e.block, err = c.encode(m)
	}
	if err != nil {
		return e, status.Errorf(codes.Internal, "grpc: error while marshaling: %v", err)
	}
	if limit = min(limit, maxMessage); e.size() > limit {
		return e, status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", e.size(), limit)
	}
	return e, nil
}

func encodeProto(m proto.Message, mayLend bool) (e encoded, err error) {
	size := proto.Size(m)
	if mayLend && size >= minBulk {
		if path := findBulk(m.ProtoReflect(), size, maxBulkDepth); path != nil {
			return encodeAroundBulk(m, path)
		}
	}
	e.block = newBlock(size)
	e.data, err = proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(e.data, m)
	return e, err
}

func (c *codec) encode(m any) (b *block, err error) {
	if m == nil {
		return newBlock(0), nil
	}
	if c.v1 != nil {
		data, err := c.v1.Marshal(m)
		b = newBlock(len(data))
		b.data = append(b.data, data...)
		return b, err
	}
	data, err := c.v2.Marshal(m)
	if err != nil {
		return nil, err
	}
	defer data.Free()
	b = newBlock(data.Len())
	b.data = b.data[:data.Len()]
	data.CopyTo(b.data)
	return b, nil
}

// unmarshal decodes data, which is part of b, into m. If m goes on referring
// to data, b is marked as kept. Its errors are statuses.
func (c *codec) unmarshal(b *block, data []byte, m any) (err error) {
	if message, ok := m.(proto.Message); ok && c.stock {
		proto.Reset(message) // which Unmarshal would do through reflection
		if len(data) >= minBulk {
			err = decodeAroundBulk(b, data, message)
		} else {
			err = proto.UnmarshalOptions{Merge: true}.Unmarshal(data, message)
		}
	} else if c.v1 != nil {
		err = c.v1.Unmarshal(bytes.Clone(data), m)
	} else {
		buffers := mem.BufferSlice{mem.Copy(data, mem.DefaultBufferPool())}
		err = c.v2.Unmarshal(buffers, m)
		buffers.Free()
	}
	if err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	return nil
}

func contentType(subtype string) string {
	if subtype == "" {
		return "application/grpc"
	}
	return "application/grpc+" + subtype
}
