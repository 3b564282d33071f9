openapi: 3.0.3
info: {title: Shop, version: "1"}
servers:
  - url: /api
paths:
  /orders/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      operationId: getOrder
      summary: 查看订单
      parameters:
        - {name: id, in: query, schema: {type: integer}}
        - {name: tags, in: query, schema: {type: array, items: {type: string}}}
        - {name: sort, in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: filter, in: query, schema: {type: object}}
        - {name: country, in: query, schema: {type: string, enum: [NO, SE, 2027-01-01, 12:30]}}
        - {name: X-Note, in: header, schema: {type: string}}
        - {name: theme, in: cookie, schema: {type: string}}
        - {name: Authorization, in: header, schema: {type: string}}
        - {name: key, in: query, required: true, schema: {type: string}}
      responses:
        200: {description: The order.}
    put:
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Order"}
  /orders/{id}/refund:
    post:
      operationId: refund
      parameters:
        - $ref: "#/components/parameters/Id"
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {type: object, properties: {why: {type: string}}}
components:
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: string}}
  schemas:
    Order:
      type: object
      required: [number, total]
      properties:
        number: {type: integer, readOnly: true}
        total: {type: number, minimum: 0, exclusiveMinimum: true}
        title: {type: string, nullable: true}
        parts: {type: array, items: {$ref: "#/components/schemas/Order"}}
